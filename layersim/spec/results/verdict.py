from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Verdict:
    """How one backend fared against its op's reference."""

    op: str
    backend: str
    status: Literal["passed", "failed", "skipped"]
    error: float | None = None
    """The largest relative error of any result, if it passed."""
    reason: str = ""
    on_cpu: bool = field(default=False, compare=False)
    """Then it says nothing of what the backend does on a GPU."""
