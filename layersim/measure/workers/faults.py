"""Turns a worker's errors into messages for the user."""

import traceback

from layersim.measure.workers import status
from layersim.spec.errors import LayersimError

BAD_ADDRESS = ("illegal memory access", "misaligned address", "global/shared address space")
LESS_MEMORY = "use fewer tokens, --chunk (or in training --checkpoint), a larger --tp or fewer --layers"


class WorkerFault(LayersimError):
    """A job crashed, hung or ran out of memory."""


class NotReplayable(WorkerFault):
    """A CUDA graph of the step cannot replace its eager calls."""


class NotCapturable(NotReplayable):
    """The process is left in the middle of a capture, and must not be used again."""


def explain(error: BaseException) -> LayersimError:
    """Rewrites an error in a worker for the user, and adds what the job was doing."""
    if isinstance(error, LayersimError):
        return error
    text = str(error).strip()
    if isinstance(error, MemoryError) or "out of memory" in text.lower() or "can't allocate memory" in text:
        return WorkerFault(f"out of memory while {status.current()}; {LESS_MEMORY}")
    if any(words in text for words in BAD_ADDRESS):
        return WorkerFault(f"illegal memory access while {status.current()}")
    lines = [line[:300] for line in text.splitlines() if line.strip()]
    detail = "\n".join(lines if len(lines) <= 6 else [*lines[:3], "...", *lines[-3:]])
    place = traceback.extract_tb(error.__traceback__)[-1]
    return WorkerFault(
        f"failed while {status.current()}: {type(error).__name__} at {place.filename}:{place.lineno}: {detail}"
    )
