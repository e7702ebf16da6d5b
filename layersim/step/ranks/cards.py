"""The one kind of device that a job's ranks share."""

from layersim.measure.ranks.team import Team
from layersim.measure.workers.worker import Progress
from layersim.spec.cards import Card
from layersim.spec.errors import LayersimError


def require_same_card(card: Card | None, team: Team, progress: Progress) -> None:
    names = team.gather(card and card.name, progress)
    if len(set(names)) == 1:
        return
    if None in names:
        raise LayersimError(
            f"there is no GPU for rank {names.index(None)}; give torchrun no more processes on a node than it has "
            "GPUs (in CUDA_VISIBLE_DEVICES, if that is set), or use --device cpu"
        )
    odd = next(rank for rank, name in enumerate(names) if name != names[0])
    raise LayersimError(f"rank 0 has {names[0]} and rank {odd} has {names[odd]}; all ranks need the same kind of GPU")
