"""The settings that a point of a scenario may have, and how their values are parsed."""

import math
import random
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from layersim.spec.errors import LayersimError, known_word, unknown
from layersim.spec.io.counts import shown
from layersim.spec.request.options import PARSERS, Options, Parser, parse_switch
from layersim.spec.request.what_if import parse_what_if
from layersim.spec.request.workload import MAX_SEQUENCES, parse_count, parse_seqlens

Settings = dict[str, Any]
"""A flat mapping. The members of `GROUPS` have dotted keys, such as `dims.hidden` and `backends.gdn`."""

FORWARD, BACKWARD, BOTH = PASSES = ("forward", "backward", "forward+backward")
GROUPS = ("dims", "backends", "what_if")
OP_KEYS = ("op", "backend", "dims", "seqlens", "batch", "split", "prefix", "pass", "graphs", "gates", "seed")
# A file from someone else does not get to choose where traces are written.
MODEL_KEYS = ("model", "split", *(name for name in Options.__annotations__ if name != "trace"))
STEP_OPTIONS = (
    *("mode", "chunk", "kv_dtype", "mixer", "ssd_chunk", "preset", "views", "draft", "accepted"),
    *("input", "output", "concurrency", "rate", "requests"),
    *("steps", "checkpoint", "accumulate", "optimizer_state", "freeze", "dp", "fsdp", "inter_node_bandwidth"),
    *("checkpoint_policy", "cp", "expert_ranks", "all2all"),
)
"""The options of `simulate` that only a dry run of `bench` takes, because they size a whole step."""
MAX_DIM = 2**20


def _parse_dim(value: Any, what: str) -> int:
    """A switch among an op's sizes may be written true or false."""
    return parse_count({"true": 1, "false": 0}.get(str(value).lower(), value), what, 0, MAX_DIM)


_PARSERS: dict[str, Parser] = {
    **PARSERS,
    **dict.fromkeys(("tp", "split"), parse_count),
    **dict.fromkeys(("backend", "backends", "model", "preset"), lambda value, what: str(value).strip()),
    "op": lambda value, what: str(value).strip().lower(),
    "pass": lambda value, what: known_word(str(value).replace(" ", ""), what, PASSES),
    "graphs": parse_switch,
    "dims": _parse_dim,
}


def cleaned(given: Mapping[Any, Any], valid: tuple[str, ...]) -> Settings:
    """Flattens and parses the settings. Each is checked alone; a bad combination is found when its point runs."""
    found: Settings = {}
    for key, value in _flattened(given):
        group, dot, member = key.partition(".")
        if group not in valid or (dot and group not in GROUPS):
            raise unknown("key", key, valid)
        if group in GROUPS and not member:
            raise LayersimError(f"{key} must be keys with values, or one such as {key}.NAME, not {shown(value)}")
        if key in found:
            raise LayersimError(f"duplicate key {key!r}; keep one")
        found[key] = None if value is None and group not in GROUPS else _value(key, value)
    return found


def group_of(settings: Settings, group: str) -> dict[str, Any]:
    return {key.partition(".")[2]: value for key, value in settings.items() if key.startswith(f"{group}.")}


def lengths_of(settings: Settings) -> tuple[int, ...]:
    """With `split`, the tokens are cut at seeded random places into that many sequences."""
    lengths = parse_seqlens(settings.get("seqlens", 8192), settings.get("batch", 1))
    tokens, parts = sum(lengths), settings.get("split")
    if parts is None:
        return lengths
    if parts > (most := min(tokens, MAX_SEQUENCES)):
        raise LayersimError(f"split {parts} is too many sequences for {tokens:,} tokens; use at most {most:,}")
    cuts = sorted(random.Random(settings.get("seed", 0)).sample(range(1, tokens), parts - 1))
    return tuple(end - start for start, end in pairwise([0, *cuts, tokens]))


def text_of(value: Any) -> str:
    """Formats a value as it would be written in a scenario file."""
    if isinstance(value, list | tuple):
        return "+".join(map(str, value))
    return "default" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _flattened(given: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in given.items():
        key = str(name).strip().lower().replace("-", "_")
        if key in GROUPS and isinstance(value, Mapping):
            yield from ((f"{key}.{str(member).strip().lower()}", item) for member, item in value.items())
        else:
            yield key, value


def _value(key: str, value: Any) -> Any:
    group = key.partition(".")[0]
    if group == "seqlens":
        lengths = parse_seqlens(value)
        return value if isinstance(value, str | int) else list(lengths)
    if not isinstance(value, str | int | float) or (isinstance(value, float) and not math.isfinite(value)):
        raise LayersimError(f"{key} must be one word or one finite number, not {shown(value)}")
    if group == "what_if":
        parse_what_if({key.partition(".")[2]: value})
    parsed = _PARSERS[group](value, key) if group in _PARSERS else value
    # Tables show a real number as it was written: 50, and not 50.0.
    return value if isinstance(parsed, float) else parsed
