"""The times that `--what-if` and `--timings` assume."""

from collections.abc import Mapping
from dataclasses import dataclass

from layersim.spec.errors import LayersimError, inside
from layersim.spec.io.counts import real_number, shown
from layersim.spec.io.durations import duration_ms, split_unit
from layersim.spec.io.timings import Timings, read_timings

TIMINGS = "--timings"
"""The key of a file's times among the gains. The file itself names its ops."""
LEAST_FACTOR, MOST_FACTOR = 1e-6, 1e30
MOST_BARE_FACTOR = 10
"""A larger number without an `x` may well be a time that lacks its unit."""


@dataclass(frozen=True)
class CallTime:
    """The time that each call is assumed to take."""

    ms: float


Gain = float | CallTime | Timings | None
"""A number says how many times as fast the op is. None means that it reaches its roofline."""
Gains = Mapping[str, Gain]
"""A key is an op, or several joined by `+`. A block's name may follow after a dot."""


def parse_what_if(value: object, timings: str | None = None) -> dict[str, Gain]:
    if not isinstance(value, Mapping):
        raise LayersimError(f"what_if maps ops to gains, as {{'gdn': '2.5x'}} does; {shown(value)} does not")
    gains: dict[str, Gain] = {}
    for op, gain in value.items():
        with inside(f"--what-if {op}={gain}"):
            if (key := "".join(str(op).lower().split())) in gains:
                raise LayersimError(f"{key} is named twice; give it once")
            if not all(key.split(".")):
                raise LayersimError("name an op, as gdn, or an op and a block, as linear.mlp")
            gains[key] = _gain(gain)
    return gains | ({TIMINGS: read_timings(timings)} if timings else {})


def op_and_block(key: str) -> tuple[str, str]:
    op, _, block = key.partition(".")
    return op, block


def named_ops_and_blocks(gains: Gains) -> list[tuple[str, str]]:
    keys = (name for key, gain in gains.items() for name in (gain.ops if isinstance(gain, Timings) else [key]))
    return [op_and_block(key) for key in keys]


def named_ops(gains: Gains) -> list[str]:
    return [op for op, _ in named_ops_and_blocks(gains)]


def is_inside(block: str, named: str) -> bool:
    """`moe` includes its part `moe.shared`, and an empty name includes every block."""
    return not named or f"{block.lower()}.".startswith(f"{named}.")


def describe_gain(gain: Gain) -> str:
    if isinstance(gain, CallTime):
        return f"{gain.ms * 1e3:g}us" if gain.ms < 1 else f"{gain.ms:g}ms"
    return "roofline" if gain is None else gain.name if isinstance(gain, Timings) else f"{gain:g}x"


def _gain(value: object) -> Gain:
    if (text := str(value).strip().lower()) == "roofline":
        return None
    number, unit_ms = split_unit(text)
    if unit_ms:
        return CallTime(duration_ms(number, unit_ms, "."))
    try:
        factor = real_number(text.removesuffix("x").removesuffix("\N{MULTIPLICATION SIGN}"))
    except ValueError:
        raise LayersimError("write a speedup such as 2.5x, a time for each call such as 95us, or roofline") from None
    if not LEAST_FACTOR <= factor <= MOST_FACTOR:
        raise LayersimError("a speedup is a number above 0, such as 2.5x, or 0.8x for a slowdown")
    if isinstance(value, str) and factor > MOST_BARE_FACTOR and not text.endswith(("x", "\N{MULTIPLICATION SIGN}")):
        raise LayersimError(f"{text} could be a speedup or a time; write {text}x or {text}us")
    return factor
