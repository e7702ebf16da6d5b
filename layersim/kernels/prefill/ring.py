"""A ring of stages in shared memory, which one group of warps fills and two others read, for kernels in Gluon.

Each multiprocessor runs one program, which takes items of work from a counter. Tiles of one expert then run at the
same time, and find its weights in the L2 cache. An item's number travels with its first stage, and -1 ends the work.
A ring is a tuple of the barriers for full stages, those for empty ones, and the numbers. `count` counts all its stages.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from layersim.kernels.prefill.narrow_down import barrier


def programs_for(x: Tensor) -> int:
    return torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 1


@gluon.jit
def new_ring(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tuple:
    """A stage is full after this many `ARRIVALS`."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    items = gl.allocate_shared_memory(gl.int32, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), ARRIVALS)
        mbarrier.init(empty.index(stage), 2)
    fence_async_shared()
    barrier()
    return full, empty, items


@gluon.jit
def wait_empty(ring: gl.tuple, count: int) -> int:
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(count % STAGES), (count // STAGES + 1) % 2)
    return count % STAGES


@gluon.jit
def wait_full(ring: gl.tuple, count: int) -> int:
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[0].index(count % STAGES), count // STAGES % 2)
    return count % STAGES


@gluon.jit
def release(ring: gl.tuple, count: int) -> None:
    barrier()
    mbarrier.arrive(ring[1].index(count % ring[0].shape[0]))


@gluon.jit
def skip(ring: gl.tuple, count: int, end: int) -> None:
    for each in range(count, end):
        wait_full(ring, each)
        release(ring, each)


@gluon.jit
def send_item(ring: gl.tuple, count: int, item: int) -> None:
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    ring[2].index(wait_empty(ring, count)).store(gl.zeros([1], gl.int32, ONE) + item)
    barrier()


@gluon.jit
def send_end(ring: gl.tuple, count: int, ARRIVALS: gl.constexpr) -> None:
    send_item(ring, count, -1)
    mbarrier.arrive(ring[0].index(count % ring[0].shape[0]), count=ARRIVALS)


@gluon.jit
def received_item(ring: gl.tuple, count: int) -> int:
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return gl.max(ring[2].index(wait_full(ring, count)).load(ONE), 0)


@gluon.jit
def next_item(counter: gl.tensor) -> int:
    """Each program's first item is its own number."""
    return gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")


@gluon.jit
def used_tiles(tiles: gl.tensor, most: int, HELD: gl.constexpr) -> int:
    """Counts the tiles of this rank's experts, which come first."""
    LINE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    used = gl.zeros([1024], gl.int32, LINE)
    for first in range(0, most, 1024):
        tile = first + gl.arange(0, 1024, LINE)
        expert, rows = gl.load(tiles + tile * 3, tile < most, 0), gl.load(tiles + tile * 3 + 2, tile < most, 0)
        used += ((rows > 0) & (expert < HELD)).to(gl.int32)
    return gl.sum(used, 0)
