"""The choices about random values that change a kernel's time."""

from dataclasses import dataclass

from layersim.spec.errors import unknown

GATES = ("init", "decaying", "mixed", "none")
ROUTINGS = ("random", "balanced", "skewed")


@dataclass(frozen=True)
class Values:
    gates: str = "init"
    routing: str = "random"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.gates not in GATES:
            raise unknown("--gates", self.gates, GATES)
        if self.routing not in ROUTINGS:
            raise unknown("--routing", self.routing, ROUTINGS)
