"""The `models` command."""

from layersim.cli import options as o
from layersim.cli.output import print_answer
from layersim.report.terminal.listings import print_models
from layersim.spec.models.catalog import load_model, model_names


def models(json: o.Json = False) -> None:
    """List the models that come with layersim."""
    configs = [load_model(name) for name in model_names()]
    print_answer([config.model_dump(mode="json") for config in configs] if json else configs, print_models, json)
