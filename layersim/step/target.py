"""Finds the device that a request is measured on, and checks that it is fit for that."""

import ctypes

from layersim.measure.ranks.team import Team
from layersim.measure.workers.worker import SHARED, Progress
from layersim.spec.cards import CPU, Card
from layersim.spec.errors import LayersimError


def has_driver() -> bool:
    """Rules a GPU out without starting a worker."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def local_gpu(progress: Progress) -> Card | None:
    if not has_driver():
        return None
    # Started first, so that both processes import torch at the same time.
    SHARED.start()
    from layersim.measure.device import local_card

    return SHARED.call(local_card, progress=progress)


def card_to_measure(gpu: str | None, device: str | None, progress: Progress) -> Card | None:
    """Takes the `--gpu` and `--device` options, and returns None if they lead to an estimate."""
    return None if gpu else local_device(device, progress) if device else local_gpu(progress)


def local_device(device: str | None, progress: Progress) -> Card:
    """The GPU if there is one and `device` allows it, else the CPU."""
    card = None if device == "cpu" else local_gpu(progress)
    if card is None and device == "cuda":
        raise LayersimError("--device cuda: PyTorch finds no NVIDIA GPU here; use --device cpu")
    return card or CPU


def require_idle(card: Card, progress: Progress) -> None:
    from layersim.measure.device import other_processes_busy

    if not card.is_cpu and SHARED.call(other_processes_busy, progress=progress):
        raise LayersimError("something else is running on the GPU, and would spoil the times; stop it first")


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
