from dataclasses import dataclass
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
