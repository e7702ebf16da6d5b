"""The second GEMM of narrow experts with many rows. Two groups of warps keep the rows in registers, and share weights.

An item is a tile and a strip of columns. Its first stages hold the rows, 64 in each, and the others the weights.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from layersim.kernels.launch import dividing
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

BLOCKS = gl.constexpr(24)
"""The ring holds this many blocks of 64 by 64 values."""


@gluon.jit
def _fetch(matrix: gl.tensor, row: int, stages: gl.tuple, count: int, PIECES: gl.constexpr) -> None:
    blocks, ring = stages
    stage = wait_empty(ring, count)
    full = ring[0].index(stage)
    mbarrier.expect(full, PIECES * matrix.block_type.nbytes)
    for piece in gl.static_range(PIECES):
        tma.async_copy_global_to_shared(matrix, [row, piece * 64], full, blocks.index(stage * PIECES + piece))


@gluon.jit
def _load(
    hidden: gl.tensor,
    down: gl.tensor,
    tiles: gl.tensor,
    counter: gl.tensor,
    stages: gl.tuple,
    used: int,
    span: int,
    HIDDEN: gl.constexpr,
    PIECES: gl.constexpr,
) -> None:
    count, item = 0, gl.program_id(0)
    while item < used * (HIDDEN // 64 // span):
        entry = tiles + item % used * 3
        expert, start, rows = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
        send_item(stages[1], count, item)
        for row in range(0, rows, 64):
            _fetch(hidden, start + row, stages, count, PIECES)
            count += 1
        for turn in range(span):
            _fetch(down, expert * HIDDEN + (item // used * span + turn) * 64, stages, count, PIECES)
            count += 1
        item = next_item(counter)
    send_end(stages[1], count, 1)


@gluon.jit
def _tile(
    order: gl.tensor,
    out: gl.tensor,
    stages: gl.tuple,
    count: int,
    tile: gl.tuple,
    GROUP: gl.constexpr,
    PARTS: gl.constexpr,
    TOP_K: gl.constexpr,
    HIDDEN: gl.constexpr,
    PIECES: gl.constexpr,
) -> None:
    """The groups take turns at the tile's parts of 64 rows, and this one gets `PARTS` of them."""
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    WRITE: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    blocks, ring = stages
    start, rows, column, span = tile
    held, choices = (), ()  # type: tuple, tuple
    done = count
    for part in gl.static_range(PARTS):
        own = count + GROUP + 2 * part
        row = (GROUP + 2 * part) * 64 + gl.arange(0, 64, gl.SliceLayout(1, WRITE))
        choices += (gl.load(order + start + row, row < rows, -TOP_K),)
        skip(ring, done, own)
        stage = wait_full(ring, own)
        for piece in gl.static_range(PIECES):
            held += (blocks.index(stage * PIECES + piece).load(gl.DotOperandLayout(0, MMA, 2)),)
        fence_async_shared()
        release(ring, own)
        done = own + 1
    count += (rows + 63) // 64
    skip(ring, done, count)
    columns = gl.arange(0, 64, gl.SliceLayout(0, WRITE))[None, :]
    for turn in range(span):
        stage = wait_full(ring, count + turn)
        totals = ()  # type: tuple
        for part in gl.static_range(PARTS):
            total = gl.zeros([64, 64], gl.float32, MMA)
            for piece in gl.static_range(PIECES):
                weights = blocks.index(stage * PIECES + piece).permute((1, 0))
                total = warpgroup_mma(held[part * PIECES + piece], weights, total, use_acc=piece > 0, is_async=True)
            totals += (total,)
        for part in gl.static_range(PARTS):
            result = warpgroup_mma_wait((PARTS - 1 - part) * PIECES, deps=[totals[part]])
            if part == PARTS - 1:
                release(ring, count + turn)
            token = (choices[part] // TOP_K)[:, None]
            target = out + (column + turn * 64) + (token.to(gl.int64) * HIDDEN + columns)
            gl.atomic_add(target, gl.convert_layout(result.to(gl.bfloat16), WRITE), token >= 0, sem="relaxed")


@gluon.jit
def _multiply(
    operands: gl.tuple,
    stages: gl.tuple,
    GROUP: gl.constexpr,
    TOP_K: gl.constexpr,
    HIDDEN: gl.constexpr,
    PIECES: gl.constexpr,
) -> None:
    order, tiles, out, used, span = operands
    ring, count = stages[1], 0
    item = received_item(ring, count)
    while item >= 0:
        entry = tiles + item % used * 3
        rows = gl.load(entry + 2)
        tile, end = (gl.load(entry + 1), rows, item // used * span * 64, span), count + (rows + 63) // 64 + span
        if rows > (GROUP + 2) * 64:
            _tile(order, out, stages, count, tile, GROUP, 2, TOP_K, HIDDEN, PIECES)
        elif rows > GROUP * 64:
            _tile(order, out, stages, count, tile, GROUP, 1, TOP_K, HIDDEN, PIECES)
        else:
            skip(ring, count, end)
        count = end
        item = received_item(ring, count)


@gluon.jit(do_not_specialize=["most_tiles", "span"])
def layersim_experts_queued_down(
    hidden: gl.tensor,
    down: gl.tensor,
    order: gl.tensor,
    tiles: gl.tensor,
    counter: gl.tensor,
    out: gl.tensor,
    most_tiles: int,
    span: int,
    HELD: gl.constexpr,
    TOP_K: gl.constexpr,
    HIDDEN: gl.constexpr,
    PIECES: gl.constexpr,
) -> None:
    used = used_tiles(tiles, most_tiles, HELD)
    stages = gl.allocate_shared_memory(down.dtype, [BLOCKS, 64, 64], down.layout), new_ring(BLOCKS // PIECES, 1)
    operands = order, tiles, out, used, span
    gl.warp_specialize(
        [
            (_multiply, (operands, stages, gl.constexpr(0), TOP_K, HIDDEN, PIECES)),
            (_multiply, (operands, stages, gl.constexpr(1), TOP_K, HIDDEN, PIECES)),
            (_load, (hidden, down, tiles, counter, stages, used, span, HIDDEN, PIECES)),
        ],
        [4, 1],
        [232, 40],
    )


def queued_down(
    hidden: Tensor, down: Tensor, order: Tensor, tiles: Tensor, counter: Tensor, strip: int, out: Tensor
) -> None:
    """Adds to out [tokens, hidden], at most `strip` columns at a time. Tiles have up to 256 rows. `counter` is 0."""
    (held, size, width), layout = down.shape, gl.NVMMASharedLayout(128, 16, 2)
    matrices = (TensorDescriptor.from_tensor(each.view(-1, width), [64, 64], layout) for each in (hidden, down))
    layersim_experts_queued_down[(programs_for(out),)](
        *(*matrices, order, tiles, counter, out, len(tiles), dividing(size, most=strip) // 64),
        *(held, len(order) // len(out), size, width // 64),
        num_warps=4,
        maxnreg=168,
    )
