"""Presets: a choice of backend for each op, as data."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, StrictBool

from layersim.spec.engines import ENGINES
from layersim.spec.errors import LayersimError, unknown
from layersim.spec.io.counts import shown
from layersim.spec.io.fields import ANY_CASE_KEYS, Count, Name, Spec, Text, as_list, lower_case_keys, one_of
from layersim.spec.io.files import read_yaml, validated
from layersim.spec.io.own_files import TUNED_PRESET
from layersim.spec.merged_ops import preset_key
from layersim.spec.models.config import TRAITS, Dtype

SCHEMA = 1

_FOLDER = Path(__file__).parent / "preset_files"


class StandIn(Spec):
    """Where the preset chooses `backend` for `op`, the engine really runs another kernel."""

    op: Annotated[Name, AfterValidator(preset_key)]
    backend: Name
    real: Annotated[str, Field(min_length=1)]
    """The engine's kernel, in words."""
    dtype: Dtype | None = None
    ep: StrictBool | None = None
    """With `dtype`, it narrows the calls that are meant. None stands for all."""

    @property
    def note(self) -> str:
        return f"{self.op} backend {self.backend} stands in for {self.real}, so its row is marked extrapolated"


@dataclass(frozen=True)
class Preset:
    name: str
    backends: Mapping[str, tuple[str, ...]]
    """For each op, backends in order of preference. An op that is not listed uses `torch`.

    A key such as `conv(bias)` chooses for the calls that set that option. One such as `linear+swiglu` fuses those ops.
    """
    separate_projections: bool = False
    """Whether a training step has a GEMM for each projection, where an engine merges them."""
    engine: str | None = None
    """The key in `ENGINES` of the stack that runs a prefill; None for vLLM."""
    stand_ins: tuple[StandIn, ...] = ()
    for_models: Mapping[str, "Choices"] = field(default_factory=dict)
    """For a trait of a model, the choices that replace those above."""

    def for_model(self, traits: Collection[str]) -> "Preset":
        preset = self
        for own in (own for trait, own in self.for_models.items() if trait in traits):
            backends, stand_ins = {**preset.backends, **own.backends}, (*preset.stand_ins, *own.stand_ins)
            preset = replace(preset, backends=backends, stand_ins=stand_ins)
        return preset

    def adding(self, backends: Mapping[str, str]) -> "Preset":
        return replace(self, backends={**self.backends, **{op: (name,) for op, name in backends.items()}})


def _plain_name(name: str) -> str:
    if ":" in name:
        raise ValueError(
            f"{name!r} names code, which a preset never imports; pass it with --backend OP=MODULE:FUNCTION"
        )
    if not re.fullmatch(r"[a-z0-9_]+([.-][a-z0-9_]+)*", name):
        raise ValueError(f"{shown(name)} is not a name; write one name, or a list such as [vllm, compile]")
    return name


def _op_key(key: str) -> str:
    if "+" in key:
        return "+".join(_plain_name(part.strip()) for part in key.split("+"))
    return key if re.fullmatch(r"\w+\(\w+\)", key) else preset_key(_plain_name(key))


def _known_schema(schema: int) -> int:
    if schema != SCHEMA:
        raise ValueError(f"this version of layersim reads schema {SCHEMA}, not {shown(schema)}")
    return schema


def _known_engine(name: str) -> str:
    if name not in ENGINES:
        raise ValueError(str(unknown("engine", name, ENGINES)))
    return name


_PlainName = Annotated[Name, AfterValidator(_plain_name)]
_Preferences = Annotated[tuple[_PlainName, ...], Field(min_length=1), BeforeValidator(as_list)]


class Choices(Spec):
    backends: Annotated[
        dict[Annotated[Name, AfterValidator(_op_key)], _Preferences],
        BeforeValidator(lambda ops: {} if ops is None else lower_case_keys(ops)),
    ]
    stand_ins: tuple[StandIn, ...] = ()


class _PresetFile(Choices):
    # BaseModel has a method named `schema`.
    version: Annotated[Count, AfterValidator(_known_schema)] = Field(SCHEMA, alias="schema")
    description: Text = ""
    separate_projections: StrictBool = False
    engine: Annotated[Name, AfterValidator(_known_engine)] | None = None
    for_models: Annotated[dict[Annotated[str, one_of("trait", TRAITS)], Choices], ANY_CASE_KEYS] = Field(
        default_factory=dict
    )


@cache
def preset_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def load_preset(name_or_path: str | os.PathLike[str]) -> Preset:
    """A shipped preset by name, or a YAML file."""
    if not isinstance(name_or_path, str | os.PathLike):
        raise LayersimError(f"a preset is a name or a path, not {shown(name_or_path)}")
    given = os.fspath(name_or_path)
    name, path = given.strip().lower(), Path(os.path.expanduser(given))
    if name in preset_names():
        return _shipped_preset(name)
    if not (os.path.isfile(path) or os.sep in name or name.endswith((".yaml", ".yml"))):
        error = unknown("preset", given, [*preset_names(), "fastest"])
        raise LayersimError(f"{error}, or the path of a YAML file")
    return _read_preset(path)


@cache
def _shipped_preset(name: str) -> Preset:
    return _read_preset(_FOLDER / f"{name}.yaml")


def _read_preset(path: Path) -> Preset:
    found = validated(_PresetFile, read_yaml(path), str(path))
    return Preset(
        path.stem, found.backends, found.separate_projections, found.engine, found.stand_ins, found.for_models
    )


def write_preset(
    path: str | os.PathLike[str],
    backends: Mapping[str, str | list[str]],
    subject: str,
    separate_projections: bool = False,
    engine: str | None = None,
) -> None:
    """Writes what `tune` found for `subject`."""
    layout = {"separate_projections": True} if separate_projections else {}
    data = {
        "schema": SCHEMA,
        "description": f"The fastest backends for {subject}",
        **layout,
        **({"engine": engine} if engine else {}),
        "backends": dict(backends),
    }
    validated(_PresetFile, data, f"cannot write {path}")
    TUNED_PRESET.write(path, yaml.safe_dump(data, sort_keys=False, allow_unicode=True).encode())
