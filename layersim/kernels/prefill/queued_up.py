"""The first GEMM of experts with many rows. Some warps only load, so the next tile arrives while this one ends."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from layersim.kernels.prefill.ring import (
    new_ring,
    next_item,
    programs_for,
    received_item,
    release,
    send_end,
    send_item,
    skip,
    used_tiles,
    wait_empty,
    wait_full,
)

STAGES, ARRIVALS = gl.constexpr(4), gl.constexpr(129)
"""Each of the 128 loading threads arrives for its rows, and one of them also for the weights."""


@gluon.jit
def _located(tiles: gl.tensor, item: int, WIDTH: gl.constexpr, ROWS: gl.constexpr) -> gl.tuple:
    """An item's expert, first row, number of rows and first column. It has at most 128 rows, and 128 columns."""
    part, column = item // (WIDTH // 128), item % (WIDTH // 128) * 128
    entry, first = tiles + part // (ROWS // 128) * 3, part % (ROWS // 128) * 128
    return gl.load(entry), gl.load(entry + 1) + first, gl.load(entry + 2) - first, column


@gluon.jit
def _load(
    x: gl.tensor,
    gate_up: gl.tensor,
    order: gl.tensor,
    tiles: gl.tensor,
    counter: gl.tensor,
    stages: gl.tuple,
    items: int,
    TOP_K: gl.constexpr,
    HIDDEN: gl.constexpr,
    WIDTH: gl.constexpr,
    ROWS: gl.constexpr,
) -> None:
    READ: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    inputs, blocks, ring = stages
    count, item = 0, gl.program_id(0)
    row, depth = gl.arange(0, 64, gl.SliceLayout(1, READ))[:, None], gl.arange(0, 64, gl.SliceLayout(0, READ))[None, :]
    while item < items:
        expert, start, rows, column = _located(tiles, item, WIDTH, ROWS)
        if rows > 0:
            upper = x + (gl.load(order + start + row, row < rows, 0) // TOP_K).to(gl.int64) * HIDDEN + depth
            lower = x + (gl.load(order + start + 64 + row, row + 64 < rows, 0) // TOP_K).to(gl.int64) * HIDDEN + depth
            send_item(ring, count, item)
            for step in range(0, HIDDEN, 64):
                stage = wait_empty(ring, count)
                full = ring[0].index(stage)
                mbarrier.expect(full, gate_up.block_type.nbytes)
                tma.async_copy_global_to_shared(gate_up, [2 * expert, column, step], full, blocks.index(stage))
                async_copy.async_copy_global_to_shared(inputs.index(2 * stage), upper + step, row < rows)
                if rows > 64:
                    async_copy.async_copy_global_to_shared(inputs.index(2 * stage + 1), lower + step, row + 64 < rows)
                async_copy.mbarrier_arrive(full, increment_count=False)
                count += 1
        item = next_item(counter)
    send_end(ring, count, ARRIVALS)


@gluon.jit
def _product(stages: gl.tuple, count: int, total: gl.tensor, ADD: gl.constexpr, HALF: gl.constexpr) -> gl.tensor:
    inputs, blocks, ring = stages
    stage = wait_full(ring, count)
    fence_async_shared()
    weights = blocks.index(stage).reshape([256, 64]).permute((1, 0))
    return warpgroup_mma(inputs.index(2 * stage + HALF), weights, total, use_acc=ADD, is_async=True)


@gluon.jit
def _multiply(
    operands: gl.tuple,
    stages: gl.tuple,
    HALF: gl.constexpr,
    HIDDEN: gl.constexpr,
    WIDTH: gl.constexpr,
    ROWS: gl.constexpr,
) -> None:
    """Computes one half of each item's rows."""
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16])
    WRITE: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    STEPS: gl.constexpr = HIDDEN // 64
    weights, order, tiles, hidden = operands
    ring, count = stages[2], 0
    item = received_item(ring, count)
    while item >= 0:
        _, start, rows, column = _located(tiles, item, WIDTH, ROWS)
        start, rows = start + HALF * 64, rows - HALF * 64
        if rows > 0:
            own = gl.arange(0, 64, gl.SliceLayout(1, MMA))
            choice = gl.load(order + start + own, own < rows, 0)
            total = _product(stages, count, gl.zeros([64, 256], gl.float32, MMA), False, HALF)
            weight = gl.load(weights + choice)
            for step in range(1, STEPS):
                total = _product(stages, count + step, total, True, HALF)
                warpgroup_mma_wait(1, deps=[total])
                release(ring, count + step - 1)
            result = warpgroup_mma_wait(0, deps=[total])
            release(ring, count + STEPS - 1)
            gate, up = gl.split(gl.permute(gl.reshape(result, [64, 2, 128]), [0, 2, 1]))
            scale = gl.convert_layout(weight, gl.SliceLayout(1, gate.type.layout), assert_trivial=True)
            root = gl.rsqrt(1.0 + gl.exp2(gate * -1.4426950408889634))  # as in sigmoid.py
            rounded = gl.convert_layout((gate * root * root * up * scale[:, None]).to(gl.bfloat16), WRITE)
            row = gl.arange(0, 64, gl.SliceLayout(1, WRITE))[:, None]
            place = row * WIDTH + gl.arange(0, 128, gl.SliceLayout(0, WRITE))[None, :]
            gl.store(hidden + start.to(gl.int64) * WIDTH + column + place, rounded, row < rows)
        else:
            skip(ring, count, count + STEPS)
        count += STEPS
        item = received_item(ring, count)


@gluon.jit(do_not_specialize=["most_tiles"])
def layersim_experts_up_queued(
    x: gl.tensor,
    gate_up: gl.tensor,
    weights: gl.tensor,
    order: gl.tensor,
    tiles: gl.tensor,
    counter: gl.tensor,
    hidden: gl.tensor,
    most_tiles: int,
    HELD: gl.constexpr,
    TOP_K: gl.constexpr,
    HIDDEN: gl.constexpr,
    WIDTH: gl.constexpr,
    ROWS: gl.constexpr,
) -> None:
    items = used_tiles(tiles, most_tiles, HELD) * (ROWS // 128) * (WIDTH // 128)
    inputs = gl.allocate_shared_memory(gl.bfloat16, [2 * STAGES, 64, 64], gl.NVMMASharedLayout(128, 16, 2))
    blocks = gl.allocate_shared_memory(gl.bfloat16, [STAGES, 2, 128, 64], gate_up.layout)
    operands, stages = (weights, order, tiles, hidden), (inputs, blocks, new_ring(STAGES, ARRIVALS))
    gl.warp_specialize(
        [
            (_multiply, (operands, stages, gl.constexpr(0), HIDDEN, WIDTH, ROWS)),
            (_multiply, (operands, stages, gl.constexpr(1), HIDDEN, WIDTH, ROWS)),
            (_load, (x, gate_up, order, tiles, counter, stages, items, TOP_K, HIDDEN, WIDTH, ROWS)),
        ],
        [4, 4],
        [216, 72],
    )


def queued_up(
    x: Tensor, gate_up: Tensor, weights: Tensor, order: Tensor, tiles: Tensor, rows: int, counter: Tensor
) -> Tensor:
    """As `project_up`, for a width and `rows` in multiples of 128. The int32 `counter` must be 0."""
    held, width, size = len(gate_up), gate_up.shape[1] // 2, x.shape[1]
    hidden, layout = x.new_empty(len(order), width), gl.NVMMASharedLayout(128, 16, 3)
    matrix = TensorDescriptor.from_tensor(gate_up.view(2 * held, width, size), [2, 128, 64], layout)
    layersim_experts_up_queued[(programs_for(x),)](
        *(x, matrix, weights, order, tiles, counter, hidden, len(tiles)),
        *(held, weights.shape[1], size, width, rows),
        num_warps=4,
        maxnreg=168,
    )
    return hidden
