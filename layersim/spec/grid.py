"""The points that `calibrate` chooses from."""

import os
from typing import Literal

from pydantic import Field

from layersim.spec.files import read_yaml, shipped, validated
from layersim.spec.model import Count, Spec


class GridWorkload(Spec):
    seqlens: int | str
    chunk: Count | None = None
    others: Literal["all", "mixers", "none"] = "none"
    values: bool = False
    rested: bool = False


class Grid(Spec):
    models: tuple[str, ...] = Field(min_length=1, max_length=64)
    tp: tuple[Count, ...] = Field((1,), min_length=1, max_length=8)
    preset: str = "vllm"
    workloads: tuple[GridWorkload, ...] = Field(min_length=1, max_length=64)
    most_tokens: dict[str, dict[str, Count]] = Field(default_factory=dict)


def load_grid(path: str | os.PathLike[str] | None = None) -> Grid:
    path = path or shipped("scenarios") / "calibration" / "prefill.yaml"
    return validated(Grid, read_yaml(path), str(path))
