"""The points that `calibrate` chooses from."""

import os
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from layersim.spec.errors import LayersimError, inside, unknown
from layersim.spec.io.counts import shown
from layersim.spec.io.fields import Count, Name, Spec, as_list, lower_case, lower_case_keys
from layersim.spec.io.files import read_yaml, shipped, validated
from layersim.spec.models.catalog import Config, load_model
from layersim.spec.models.config import Dtype
from layersim.spec.models.mixers import MIXERS, with_mixer
from layersim.spec.models.robot import MAX_VIEWS
from layersim.spec.request.options import ModelSource
from layersim.spec.request.parallelism import MAX_TP
from layersim.spec.request.training import STATE_BYTES
from layersim.spec.request.workload import MAX_TOKENS, parse_seqlens
from layersim.spec.scenarios.scenario import check_size

_WORD, _KEYS, _LIST = BeforeValidator(lower_case), BeforeValidator(lower_case_keys), BeforeValidator(as_list)
_Models = Annotated[tuple[str, ...], Field(max_length=64), _LIST]
_Splits = Annotated[tuple[Annotated[Count, Field(ge=1, le=MAX_TP)], ...], _LIST]
_Amount = Annotated[Count, Field(ge=1, le=MAX_TOKENS)]


def _one_step(value: Any) -> Any:
    if isinstance(value, list):
        raise ValueError(f"{shown(value)} is ambiguous; join one step's sequences with +, or write several workloads")
    try:
        if value is not None:
            parse_seqlens(value)
    except LayersimError as error:
        raise ValueError(str(error)) from None
    return value


def _state_name(name: str) -> str:
    if name not in STATE_BYTES:
        raise ValueError(str(unknown("optimizer state", name, STATE_BYTES)))
    return name


class GridWorkload(Spec):
    """One without `seqlens` is for the robot models, and one with them for the others."""

    seqlens: Annotated[int | str | None, BeforeValidator(_one_step)] = None
    batch: _Amount | None = None
    views: Annotated[Count, Field(ge=1, le=MAX_VIEWS)] | None = None
    dtype: Dtype = "bf16"
    preset: str | None = None
    backends: Annotated[dict[str, str], _KEYS] = Field(default_factory=dict)
    models: _Models = ()
    tp: _Splits = ()
    """`models` replaces the grid's own list and `tp` narrows it. Neither holds against what the user gives."""
    ep: bool = False
    chunk: _Amount | None = None
    others: Annotated[Literal["all", "mixers", "fp8", "none"], _WORD] = "none"
    values: bool = False
    rested: bool = False
    long_run: bool = False
    mode: Annotated[Literal["prefill", "train"], _WORD] = "prefill"
    accumulate: _Amount | None = None
    optimizer_state: Annotated[Name, AfterValidator(_state_name)] | None = None

    @field_validator("backends")
    @classmethod
    def _no_code(cls, backends: dict[str, str]) -> dict[str, str]:
        if any(":" in name for name in backends.values()):
            raise ValueError("a grid never imports code; give the kernel an entry point")
        return backends


class Grid(Spec):
    models: _Models = Field(min_length=1)
    tp: _Splits = Field((1,), min_length=1, max_length=8)
    preset: str = "vllm"
    workloads: tuple[GridWorkload, ...] = Field(min_length=1, max_length=128)
    most_tokens: Annotated[dict[str, Annotated[dict[str, Annotated[Count, Field(ge=0)]], _KEYS]], _KEYS] = Field(
        default_factory=dict
    )


def load_grid_model(source: ModelSource) -> Config:
    """Also takes a model with another mixer, by the name that reports give it: `qwen35-9b+kda`."""
    model, _, mixer = source.rpartition("+") if isinstance(source, str) else ("", "", "")
    return with_mixer(load_model(model), mixer) if model and mixer.lower() in MIXERS else load_model(source)


def _config_names(models: tuple[str, ...]) -> dict[str, str]:
    """By their lower case. A model that does not load is no error yet, as the user's own list may replace this one."""
    names = []
    for model in models:
        with suppress(LayersimError):
            names.append(load_grid_model(model).name)
    return {name.lower(): name for name in names}


def load_grid(path: str | os.PathLike[str] | None = None, mode: str = "prefill") -> Grid:
    """A workload's models that the grid lists too come back under the names that their configs have."""
    path = os.path.expanduser(path or shipped("scenarios") / "calibration" / f"{mode}.yaml")
    grid = validated(Grid, read_yaml(path), path)
    with inside(path):
        check_size(map(len, (grid.models, grid.tp, grid.workloads)))
        names, workloads = _config_names(grid.models), []
        for at, workload in enumerate(grid.workloads):
            with inside(f"workloads[{at}].models"):
                models = tuple(
                    names.get(name.lower()) or names.get(load_grid_model(name).name.lower(), name)
                    for name in workload.models
                )
            workloads.append(workload.model_copy(update={"models": models}))
    return grid.model_copy(update={"workloads": tuple(workloads)})
