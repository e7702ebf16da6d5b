"""Times collectives alone, over message sizes and group sizes. Runs in each rank's worker."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from layersim.measure.device import torch_device
from layersim.measure.ranks import group
from layersim.measure.workers.status import announce
from layersim.ops.base import BF16
from layersim.spec.cards import Card

Times = dict[tuple[int, str, int], float]
"""Milliseconds for each group size, collective and size in bytes of the larger buffer."""

GPU_BYTES = tuple(2**power for power in range(10, 30))
CPU_BYTES = (2**10, 2**15, 2**20)
CALLS, ROUNDS = 10, 3
HEAD_START_CYCLES = 4_000_000
"""The GPU spins for about 2 ms while the host queues a round, so that launches do not limit small messages."""


def group_sizes(ranks: int) -> list[int]:
    return [*(2**power for power in range(1, ranks.bit_length()) if 2**power < ranks), ranks]


def measure_links(card: Card, rendezvous: group.Rendezvous) -> Times:
    """Each group holds the first ranks, which torchrun places on as few nodes as it can."""
    device, times = torch_device(card), Times()
    with group.process_group(rendezvous, card) as team:
        for ranks in group_sizes(team.size):
            members = dist.new_group(list(range(ranks)))
            for size_bytes in (CPU_BYTES if card.is_cpu else GPU_BYTES) if team.rank < ranks else ():
                announce(f"timing collectives of {size_bytes:,} bytes among {ranks} ranks")
                part = torch.zeros(-(-size_bytes // (BF16 * ranks)), dtype=torch.bfloat16, device=device)
                whole = part.repeat(ranks)
                for name, call in group.bare_calls(part, whole).items():
                    rounds = [_round_ms(partial(call, group=members), device) for _ in range(1 + ROUNDS)]
                    times[ranks, name, whole.nbytes] = statistics.median(rounds[1:])
            team.gather(None, announce)
    return times


def _round_ms(call: Callable[[], object], device: torch.device) -> float:
    """The first call is not timed: it brings the ranks together."""
    if device.type != "cuda":
        call()
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        return (time.perf_counter() - began) * 1e3 / CALLS
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(HEAD_START_CYCLES)
    call()
    start.record()
    for _ in range(CALLS):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / CALLS
