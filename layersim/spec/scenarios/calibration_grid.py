"""The points that `calibrate` chooses from."""

import math
import os
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from layersim.spec.errors import LayersimError, inside
from layersim.spec.io.counts import shown
from layersim.spec.io.fields import ANY_CASE, ANY_CASE_KEYS, ONE_OR_MORE, Count, Spec
from layersim.spec.io.files import read_yaml, shipped, validated
from layersim.spec.merged_ops import by_current_op
from layersim.spec.models.catalog import Config, load_model
from layersim.spec.models.config import QuantizationSpec
from layersim.spec.models.mixers import MIXERS, with_mixer
from layersim.spec.request.options import ModelSource, parse_option
from layersim.spec.request.parallelism import MAX_TP
from layersim.spec.request.workload import parse_seqlens
from layersim.spec.scenarios.scenario import check_size
from layersim.spec.scenarios.shape_models import shape_model

_Models = Annotated[tuple[str, ...], Field(max_length=64), ONE_OR_MORE]
_Splits = Annotated[tuple[Annotated[Count, Field(ge=1, le=MAX_TP)], ...], ONE_OR_MORE]
_OPS = AfterValidator(by_current_op)
_TokenLimits = Annotated[dict[str, Annotated[Count, Field(ge=0)]], ANY_CASE_KEYS]
_INT4_KINDS = {
    "awq": QuantizationSpec(zeros=True),
    "g32": QuantizationSpec(group=32),
    "awq32": QuantizationSpec(group=32, zeros=True),
}
"""The kinds of int4 checkpoint that run other kernels than `--dtype int4` alone does."""


class GridWorkload(Spec):
    """A workload without `seqlens` applies to the robot models, and one with `seqlens` to the other models."""

    seqlens: int | str | None = None
    batch: int | None = None
    views: int | None = None
    dtype: str = "bf16"
    preset: str | None = None
    backends: Annotated[dict[str, str], ANY_CASE_KEYS, _OPS] = Field(default_factory=dict)
    models: _Models = ()
    tp: _Splits = ()
    """`models` replaces the grid's own list and `tp` narrows it. The command's options override both."""
    ep: bool = False
    cp: int | None = None
    expert_ranks: int | None = None
    all2all: str | None = None
    """These three apply only at TP 1, and each expert rank is a replica."""
    chunk: int | None = None
    others: Annotated[Literal["all", "mixers", "fp8", "none"], ANY_CASE] = "none"
    values: bool = False
    rested: bool = False
    long_run: bool = False
    mode: str = "prefill"
    prefix: int | None = None
    kv_dtype: str | None = None
    draft: int | None = None
    batches: Annotated[tuple[Annotated[Count, Field(ge=1)], ...], Field(max_length=64), ONE_OR_MORE] = ()
    """Repeats the workload with each of these as its `batch`."""
    accumulate: int | None = None
    optimizer_state: str | None = None
    freeze: str | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _as_option(cls, value: Any, info: ValidationInfo) -> Any:
        """A key that is also an option of `run` is parsed as that option."""
        try:
            if info.field_name == "seqlens" and value is not None:
                if isinstance(value, list):
                    way_out = "join one step's sequences with +, or write several workloads"
                    raise ValueError(f"{shown(value)} is ambiguous; {way_out}")
                parse_seqlens(value)
            return parse_option(str(info.field_name), value)
        except LayersimError as error:
            raise ValueError(str(error)) from None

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
    workloads: tuple[GridWorkload, ...] = Field(min_length=1, max_length=256)
    most_tokens: Annotated[dict[str, _TokenLimits], ANY_CASE_KEYS, _OPS] = Field(default_factory=dict)


def load_grid_model(source: ModelSource) -> Config:
    """Also takes a `shape_model`, or a model with another mixer or kind of int4: `qwen35-9b+kda`, `qwen25-7b+awq`."""
    if isinstance(source, str) and (made_up := shape_model(source)):
        return made_up
    model, _, mixer = source.rpartition("+") if isinstance(source, str) else ("", "", "")
    if model and (kind := _INT4_KINDS.get(mixer.lower())):
        config = load_model(model)
        return config.model_copy(
            update={"name": f"{config.name}+{mixer.lower()}", "dtype": "int4", "quantization": kind}
        )
    return with_mixer(load_model(model), mixer) if model and mixer.lower() in MIXERS else load_model(source)


def _config_names(models: tuple[str, ...]) -> dict[str, str]:
    """Maps lower-case names to names. A model that does not load is skipped, since `--model` may replace it."""
    names = []
    for model in models:
        with suppress(LayersimError):
            names.append(load_grid_model(model).name)
    return {name.lower(): name for name in names}


def load_grid(path: str | os.PathLike[str] | None = None, mode: str = "prefill") -> Grid:
    """Where a workload names one of the grid's models, that name is replaced by the one in the model's config."""
    if mode == "serve":
        raise LayersimError("serving is priced from prefill and decode steps; calibrate those two modes")
    path = os.path.expanduser(path or shipped("scenarios") / "calibration" / f"{mode}.yaml")
    grid = validated(Grid, read_yaml(path), path)
    with inside(path):
        sizes = ((each.models or grid.models, each.tp or grid.tp, each.batches or [1]) for each in grid.workloads)
        check_size([sum(math.prod(map(len, axes)) for axes in sizes)])
        names, workloads = _config_names(grid.models), []
        for at, workload in enumerate(grid.workloads):
            with inside(f"workloads[{at}].models"):
                models = tuple(
                    names.get(name.lower()) or names.get(load_grid_model(name).name.lower(), name)
                    for name in workload.models
                )
            batches = workload.batches or [workload.batch]
            workloads += [workload.model_copy(update={"models": models, "batch": batch}) for batch in batches]
    return grid.model_copy(update={"workloads": tuple(workloads)})
