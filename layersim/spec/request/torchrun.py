"""The rank and world size that torchrun gave this process."""

from collections.abc import Mapping
from dataclasses import dataclass

from layersim.spec.errors import LayersimError

_NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    node: int = 0

    def own_gpu(self, visible: str | None) -> str:
        """This rank's entry of CUDA_VISIBLE_DEVICES; empty if the list is too short."""
        if visible is None:
            return str(self.local_rank)
        return "".join(visible.split(",")[self.local_rank : self.local_rank + 1]).strip()


def launch_of(environment: Mapping[str, str]) -> Launch | None:
    """Returns None outside torchrun. RANK alone does not count, since schedulers set it in every shell of a job."""
    if "TORCHELASTIC_RUN_ID" not in environment:
        return None
    for name in _NUMBERS:
        if not environment.get(name, "").isdecimal():
            raise LayersimError(
                f"TORCHELASTIC_RUN_ID is set, as under torchrun, but {name} is not a whole number; "
                "start layersim with torchrun, or unset TORCHELASTIC_RUN_ID"
            )
    return Launch(*(int(environment[name]) for name in _NUMBERS))
