"""The names that mark steps and op calls in a trace: `layersim.step:timed` and `layersim:moe/linear`."""

from functools import cache
from urllib.parse import quote, unquote

_STEP = "layersim.step:"
_OP = "layersim:"


def step_label(name: str) -> str:
    return _STEP + _escape(name)


@cache
def op_label(block: str, op: str) -> str:
    return f"{_OP}{_escape(block)}/{_escape(op)}"


def parse_step_label(label: str) -> str | None:
    """The step's name, or None for any other label."""
    return unquote(label.removeprefix(_STEP)) if label.startswith(_STEP) else None


def parse_op_label(label: str) -> tuple[str, str] | None:
    """`(block, op)`, or None for any other label."""
    if not label.startswith(_OP):
        return None
    block, slash, op = label.removeprefix(_OP).partition("/")
    return (unquote(block), unquote(op)) if slash else None


def is_label(name: str) -> bool:
    return name.startswith((_STEP, _OP))


def _escape(name: str) -> str:
    # Block names come from users' files, and the profiler cannot be trusted to escape them in its JSON.
    return quote(name, safe=" :,=+()[]")
