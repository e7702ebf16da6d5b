"""The local GPU: what it is, and how hard it is running."""

import gc
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import pynvml
import torch

from layersim.spec.cards import CARDS, Card, card_key

PROBE_KERNEL = "spin_kernel"
PROBE_CYCLES = (2_000, 42_000)
BUSY_PERCENT = 10
FLUSH_BYTES = 128 * 2**20


def torch_device(card: Card) -> torch.device:
    return torch.device("cpu" if card.is_cpu else "cuda")


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


@cache
def local_card() -> Card | None:
    """Runs in a worker. A card that is not in `CARDS` has its peak FLOPs and bandwidth measured."""
    if not torch.cuda.is_available() or torch.version.cuda is None:
        return None
    found = torch.cuda.get_device_properties(0)
    key = card_key(found.name)
    return CARDS.get(key) or Card(key, found.name, found.major, found.total_memory, *_peaks(), found.L2_cache_size)


def _peaks() -> tuple[float, float]:
    def seconds(work: Callable[[], object]) -> float:
        def once() -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            work()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1e3

        return min(once() for _ in range(5))

    side = 8192
    a, b = (torch.zeros(2 * side, side, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    return 4 * side**3 / seconds(lambda: a @ b[:side].T), 2 * a.nbytes / seconds(lambda: a.copy_(b))


def flush_l2(device: torch.device) -> None:
    """Evicts by reading, because written cache lines would have to be written back during the next kernel."""
    if device.type == "cuda":
        torch.empty(FLUSH_BYTES // 4, dtype=torch.float32, device=device).sum()


def launch_clock_probe() -> None:
    """Launches two kernels that spin for known numbers of cycles, so their times give the clock at that moment."""
    for cycles in PROBE_CYCLES:
        torch.cuda._sleep(cycles)


def probed_clocks_mhz(probe_ms: list[float]) -> list[float]:
    """One clock for each probe. Taking the difference between its two kernels cancels the cost of a launch."""
    cycles = PROBE_CYCLES[1] - PROBE_CYCLES[0]
    return [cycles / (long - short) / 1e3 for short, long in zip(probe_ms[::2], probe_ms[1::2], strict=False)]


def release_memory(before: Callable[[], object] = lambda: None) -> None:
    """Hands PyTorch's cached memory back to the driver, after calling `before`."""
    if torch.cuda.memory_allocated() > 2**30:
        gc.collect()
    before()
    torch.cuda.empty_cache()


@cache
def _handle() -> Any:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")


def power_w() -> float | None:
    with suppress(pynvml.NVMLError):
        (field,) = pynvml.nvmlDeviceGetFieldValues(_handle(), [pynvml.NVML_FI_DEV_POWER_INSTANT])
        return (field.value.uiVal if field.nvmlReturn == 0 else pynvml.nvmlDeviceGetPowerUsage(_handle())) / 1e3
    return None


def other_processes_busy() -> bool:
    """Call it while this process launches nothing. The driver averages over up to a second."""
    with suppress(pynvml.NVMLError):
        for _ in range(8):
            if pynvml.nvmlDeviceGetUtilizationRates(_handle()).gpu < BUSY_PERCENT:
                return False
            time.sleep(0.25)
        return True
    return False
