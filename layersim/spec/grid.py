"""The points that `calibrate` chooses from."""

import os
from typing import Literal

from pydantic import Field, field_validator

from layersim.spec.files import read_yaml, shipped, validated
from layersim.spec.model import Count, Spec


class GridWorkload(Spec):
    """One without `seqlens` is for the robot models, and one with them for the others."""

    seqlens: int | str | None = None
    views: Count | None = None
    dtype: str = "bf16"
    preset: str | None = None
    backends: dict[str, str] = Field(default_factory=dict)
    models: tuple[str, ...] = ()
    tp: tuple[Count, ...] = ()
    """`models` replaces the grid's own list and `tp` narrows it. Neither holds against what the user gives."""
    chunk: Count | None = None
    others: Literal["all", "mixers", "fp8", "none"] = "none"
    values: bool = False
    rested: bool = False
    mode: Literal["prefill", "train"] = "prefill"
    accumulate: Count | None = None
    optimizer_state: str | None = None

    @field_validator("backends")
    @classmethod
    def _no_code(cls, backends: dict[str, str]) -> dict[str, str]:
        if any(":" in name for name in backends.values()):
            raise ValueError("a grid never imports code; give the kernel an entry point")
        return backends


class Grid(Spec):
    models: tuple[str, ...] = Field(min_length=1, max_length=64)
    tp: tuple[Count, ...] = Field((1,), min_length=1, max_length=8)
    preset: str = "vllm"
    workloads: tuple[GridWorkload, ...] = Field(min_length=1, max_length=64)
    most_tokens: dict[str, dict[str, Count]] = Field(default_factory=dict)


def load_grid(path: str | os.PathLike[str] | None = None, mode: str = "prefill") -> Grid:
    path = path or shipped("scenarios") / "calibration" / f"{mode}.yaml"
    return validated(Grid, read_yaml(path), str(path))
