"""Whether a request is measured or estimated, and on what."""

import ctypes

from layersim.measure.workers.worker import SHARED, Progress
from layersim.spec.cards import CPU, Card
from layersim.spec.errors import LayersimError
from layersim.spec.request.options import Request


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


def where(request: Request, progress: Progress) -> Card | None:
    """The device to measure on, or None for an estimate."""
    if request.gpu:
        return None
    return local_device(request.device, progress) if request.device else local_gpu(progress)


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
