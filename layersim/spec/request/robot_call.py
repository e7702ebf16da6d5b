"""The options of one call of a robot model."""

from typing import Any

from layersim.spec.errors import LayersimError
from layersim.spec.models.catalog import Config
from layersim.spec.models.robot import MAX_STEPS, MAX_VIEWS, VlaConfig
from layersim.spec.request.workload import check_block_runs, parse_count


def with_robot_call(config: Config, given: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    """A robot model gets the views and steps that were asked for, and its prefix becomes `seqlens`."""
    limits = {"views": MAX_VIEWS, "steps": MAX_STEPS}
    asked = {name: parse_count(given[name], f"--{name}") for name in limits if name in given}
    if not isinstance(config, VlaConfig):
        if asked:
            raise LayersimError(f"--{next(iter(asked))} is for robot models, and {config.name} is not one")
        return config, given
    for name in ("seqlens", "chunk", "batch"):
        if name in given and (name, given[name]) != ("batch", 1):
            raise LayersimError(f"--{name} is not for {config.name}, a robot model; --views and --steps size its call")
    for name, count in asked.items():
        if count > limits[name]:
            raise LayersimError(f"--{name} must be from 1 to {limits[name]}, not {count}")
    if given["mode"] == "train":
        raise LayersimError(f"{config.name} is a robot model, and their training is not modelled; use --mode prefill")
    if str(given.get("layers", "all")).strip().lower() not in ("period", "all"):
        raise LayersimError(f"--layers {given['layers']}: all of {config.name}'s layers are always run; leave it out")
    config = config.model_copy(update=asked)
    layers = config.layer_list() + (config.steps - 1) * config.stages.action.layer_list()
    check_block_runs(config.name, sum(map(len, layers)), "fewer --steps")
    return config, given | {"seqlens": config.prefix_tokens}
