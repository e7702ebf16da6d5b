"""How the random inputs are drawn, where their values change a kernel's time."""

from dataclasses import dataclass

from layersim.spec.errors import known_word

GATES = ("init", "decaying", "mixed", "none")
ROUTINGS = ("random", "balanced", "skewed")


@dataclass(frozen=True)
class Values:
    gates: str = "init"
    routing: str = "random"
    seed: int = 0

    def __post_init__(self) -> None:
        known_word(self.gates, "--gates", GATES)
        known_word(self.routing, "--routing", ROUTINGS)
