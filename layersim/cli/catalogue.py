"""Commands that describe: `models`, `backends` and `show`."""

import layersim
from layersim.cli import options as o
from layersim.cli.output import print_json, progress, stdout
from layersim.report import listings
from layersim.spec.models.catalog import load_model, model_names
from layersim.spec.results.step import plain


def models(json: o.Json = False) -> None:
    """List the models that come with layersim."""
    configs = [load_model(name) for name in model_names()]
    if json:
        print_json([config.model_dump(mode="json") for config in configs])
    else:
        listings.print_models(configs, stdout())


def backends(json: o.Json = False) -> None:
    """List the backends, whether each can run here, and if not, why."""
    from layersim.studies.show import list_backends

    with progress() as update:
        found = list_backends(update)
    if json:
        print_json(plain(found))
    else:
        listings.print_backends(found, stdout())


def show(
    model: o.Model,
    tp: o.Tp = None,
    ep: o.Ep = False,
    seqlens: o.Seqlens = None,
    batch: o.Batch = 1,
    dtype: o.Dtype = None,
    views: o.Views = None,
    mixer: o.Mixer = None,
    json: o.Json = False,
) -> None:
    """Show the shapes, parameters and memory of one rank."""
    summary = layersim.show(model, tp=tp, ep=ep, seqlens=seqlens, batch=batch, dtype=dtype, views=views, mixer=mixer)
    if json:
        print_json(summary.to_dict())
    else:
        listings.print_summary(summary, stdout())
