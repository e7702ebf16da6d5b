"""What a point of a scenario may set, and the plain form of each value."""

import random
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from layersim.spec.errors import LayersimError, unknown
from layersim.spec.io.counts import shown, whole_number
from layersim.spec.models.mixers import MIXERS
from layersim.spec.request.options import MODES, Options, check_dtype_name, parse_host_us, parse_what_if, positive
from layersim.spec.request.training import STATE_BYTES
from layersim.spec.request.values import GATES, ROUTINGS
from layersim.spec.request.workload import MAX_SEQUENCES, MAX_TOKENS, parse_count, parse_seqlens

Settings = dict[str, Any]
"""Flat: the members of `GROUPS` have dotted keys, such as `dims.hidden` and `backends.gdn`."""

FORWARD, BACKWARD, BOTH = PASSES = ("forward", "backward", "forward+backward")
GROUPS = ("dims", "backends", "what_if")
OP_KEYS = ("op", "backend", "dims", "seqlens", "batch", "split", "prefix", "pass", "graphs", "gates", "seed")
# A file from someone else does not get to choose where traces are written.
MODEL_KEYS = ("model", "split", *(name for name in Options.__annotations__ if name != "trace"))
MAX_DIM = 2**20

_WORDS = {
    "pass": PASSES,
    "gates": GATES,
    "routing": ROUTINGS,
    "device": ("cuda", "cpu"),
    "mode": MODES,
    "mixer": MIXERS,
    "optimizer_state": tuple(STATE_BYTES),
}
_NUMBERS = {"dims": MAX_DIM, "prefix": MAX_TOKENS, "seed": 2**63 - 1}


def cleaned(given: Mapping[Any, Any], valid: tuple[str, ...]) -> Settings:
    """Refuses what is wrong whatever it is combined with."""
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
    if parts > min(tokens, MAX_SEQUENCES):
        most = min(tokens, MAX_SEQUENCES)
        raise LayersimError(f"split {parts} is too many sequences for {tokens:,} tokens; use at most {most:,}")
    cuts = sorted(random.Random(settings.get("seed", 0)).sample(range(1, tokens), parts - 1))
    return tuple(end - start for start, end in pairwise([0, *cuts, tokens]))


def text_of(value: Any) -> str:
    """As a scenario file would have it."""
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
    if not isinstance(value, str | int | float) or value != value or value in (float("inf"), float("-inf")):
        raise LayersimError(f"{key} must be one word or one finite number, not {shown(value)}")
    if group in ("batch", "split", "tp", "chunk", "dp", "accumulate", "views", "steps", "ssd_chunk"):
        return parse_count(value, key)  # type: ignore[arg-type]
    if group in _NUMBERS:
        return _number(key, value, _NUMBERS[group])
    if group in ("graphs", "ep", "checkpoint", "fsdp") and not isinstance(value, bool):
        raise LayersimError(f"{key} must be true or false, not {shown(value)}")
    if group in _WORDS:
        if (word := str(value).lower().replace(" ", "")) not in _WORDS[group]:
            raise unknown(key, str(value), _WORDS[group])
        return word
    if group in ("timeout", "inter_node_bandwidth"):
        positive(value, key)
    if group == "host_us":
        parse_host_us(value)
    if group in ("op", "gpu"):
        return str(value).strip().lower()
    if group == "dtype":
        return check_dtype_name(value)
    if group == "what_if":
        parse_what_if({key.partition(".")[2]: value})
    return str(value).strip() if group in ("backend", "backends", "model", "preset") else value


def _number(key: str, value: Any, most: int) -> int:
    switch = {"true": 1, "false": 0}.get(str(value).lower()) if key.startswith("dims.") else None
    try:
        number = whole_number(value) if switch is None else switch
    except ValueError as error:
        raise LayersimError(f"{key}: {error}") from None
    if not 0 <= number <= most:
        raise LayersimError(f"{key} must be from 0 to {most:,}, not {shown(number)}")
    return number
