"""The second GEMM of narrow experts, whose rows stay in registers, so that two programs fit on a multiprocessor.

It is written in Gluon, Triton's language with explicit layouts, because Triton keeps such rows in shared memory.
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

COLUMNS, WARPS = 64, 4
FEW_TOKENS, MANY_TOKENS = 64, 16_384
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
"""Triton 3.7 renamed it."""


@gluon.jit
def _fetch(
    down: gl.tensor,
    ring: gl.tensor,
    ready: gl.tensor,
    first_row: int,
    turn: int,
    wanted: gl.tensor,
    PIECES: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """Starts to copy one turn's weights to their stage of the ring, whose barrier in `ready` then counts the bytes."""
    COLUMNS: gl.constexpr = down.block_shape[0]
    DEPTH: gl.constexpr = down.block_shape[1]
    stage = turn % STAGES
    mbarrier.expect(ready.index(stage), PIECES * down.block_type.nbytes, pred=wanted)
    for piece in gl.static_range(PIECES):
        at = [first_row + turn * COLUMNS, piece * DEPTH]
        tma.async_copy_global_to_shared(down, at, ready.index(stage), ring.index(stage * PIECES + piece), pred=wanted)


@gluon.jit
def _tile(
    operands: gl.tuple,
    ring: gl.tensor,
    ready: gl.tensor,
    tile: gl.tuple,
    span: int,
    TOP_K: gl.constexpr,
    HIDDEN: gl.constexpr,
    PIECES: gl.constexpr,
    STAGES: gl.constexpr,
    ROWS: gl.constexpr,
    SUMMED: gl.constexpr,
) -> None:
    hidden, hidden_scales, down, down_scales, order, out = operands
    first_row, start, rows, column = tile
    COLUMNS: gl.constexpr = down.block_shape[0]
    DEPTH: gl.constexpr = down.block_shape[1]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, COLUMNS, DEPTH // 4])
    READ: gl.constexpr = gl.BlockedLayout([1, DEPTH // 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    WRITE: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    row = gl.arange(0, ROWS, gl.SliceLayout(1, WRITE))
    live = row < rows
    choice = gl.load(order + start + row, live, 0)
    read = gl.arange(0, ROWS, gl.SliceLayout(1, READ))[:, None]
    inputs = (
        hidden
        + start.to(gl.int64) * PIECES * DEPTH
        + (read * PIECES * DEPTH + gl.arange(0, DEPTH, gl.SliceLayout(0, READ))[None, :])
    )
    loaded, held, scales = (), (), ()  # type: tuple, tuple, tuple
    for piece in gl.static_range(PIECES):
        loaded += (gl.load(inputs + piece * DEPTH, read < rows, 0.0),)
        if hidden_scales is not None:
            own = gl.arange(0, ROWS, gl.SliceLayout(1, MMA))
            scales += (gl.load(hidden_scales + (start + own).to(gl.int64) * PIECES + piece, own < rows, 0.0),)
    for piece in gl.static_range(PIECES):
        held += (gl.convert_layout(loaded[piece], gl.DotOperandLayout(0, MMA, DEPTH // 32)),)
    place = choice // TOP_K if SUMMED else choice
    target = (
        out + place.to(gl.int64)[:, None] * HIDDEN + column + gl.arange(0, COLUMNS, gl.SliceLayout(0, WRITE))[None, :]
    )
    for turn in range(span):
        stage = turn % STAGES
        if hidden_scales is not None:
            factors = ()  # type: tuple
            for piece in gl.static_range(PIECES):
                factors += (gl.load(down_scales + (first_row + turn * COLUMNS) // 128 * PIECES + piece),)
        mbarrier.wait(ready.index(stage), turn // STAGES % 2)
        total = gl.zeros([ROWS, COLUMNS], gl.float32, MMA)
        for piece in gl.static_range(PIECES):
            part = ring.index(stage * PIECES + piece).permute((1, 0))
            if hidden_scales is None:
                total = warpgroup_mma(held[piece], part, total, use_acc=piece > 0, is_async=True)
            else:
                product = warpgroup_mma(held[piece], part, gl.zeros([ROWS, COLUMNS], gl.float32, MMA), use_acc=False)
                product *= (scales[piece] * factors[piece])[:, None]
                total = product if piece == 0 else total + product
        if hidden_scales is None:
            total = warpgroup_mma_wait(0, deps=[total])
        # Every warp must be done with this stage before it is filled again.
        barrier()
        _fetch(down, ring, ready, first_row, turn + STAGES, turn + STAGES < span, PIECES, STAGES)
        result = gl.convert_layout(total.to(gl.bfloat16), WRITE)
        if SUMMED:
            gl.atomic_add(target + turn * COLUMNS, result, live[:, None], sem="relaxed")
        else:
            gl.store(target + turn * COLUMNS, result, live[:, None])


@gluon.jit(do_not_specialize=["span"])
def layersim_experts_narrow_down(
    hidden: gl.tensor,
    hidden_scales: gl.tensor,
    down: gl.tensor,
    down_scales: gl.tensor,
    order: gl.tensor,
    tiles: gl.tensor,
    out: gl.tensor,
    span: int,
    HELD: gl.constexpr,
    TOP_K: gl.constexpr,
    HIDDEN: gl.constexpr,
    PIECES: gl.constexpr,
    STAGES: gl.constexpr,
    ROWS: gl.constexpr,
    SUMMED: gl.constexpr,
) -> None:
    entry = tiles + gl.program_id(0) * 3
    expert, start, rows = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
    ring = gl.allocate_shared_memory(
        down.dtype, [STAGES * PIECES, down.block_shape[0], down.block_shape[1]], down.layout
    )
    ready = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    if (rows > 0) & (expert < HELD):
        column = gl.program_id(1) * span * down.block_shape[0]
        for stage in gl.static_range(STAGES):
            mbarrier.init(ready.index(stage), 1)
        fence_async_shared()
        barrier()
        for stage in gl.static_range(STAGES):
            _fetch(down, ring, ready, expert * HIDDEN + column, stage, stage < span, PIECES, STAGES)
        operands = hidden, hidden_scales, down, down_scales, order, out
        tile = expert * HIDDEN + column, start, rows, column
        if ROWS > 64 and rows <= 64:
            _tile(operands, ring, ready, tile, span, TOP_K, HIDDEN, PIECES, STAGES, 64, SUMMED)
        else:
            _tile(operands, ring, ready, tile, span, TOP_K, HIDDEN, PIECES, STAGES, ROWS, SUMMED)
        for stage in gl.static_range(STAGES):
            mbarrier.invalidate(ready.index(stage))


def strip_for(tokens: int, width: int) -> int:
    """A wider strip shares a program's start between more columns, but its sums must fit in the L2 cache."""
    if tokens < FEW_TOKENS:
        return 128
    return 1024 if width > 128 and tokens <= MANY_TOKENS else 512


def narrow_down(
    hidden: Tensor,
    hidden_scales: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    order: Tensor,
    tiles: Tensor,
    rows: int,
    out: Tensor,
) -> None:
    """Adds to out [tokens, hidden], or fills this rank's choices of out [tokens, top_k, hidden]."""
    (held, size, width), value_bytes = down.shape, down.element_size()
    pieces, strip = width * value_bytes // 128, dividing(size, most=strip_for(len(out), width))
    layout = gl.NVMMASharedLayout(128, 8 * value_bytes, 2)
    matrix = TensorDescriptor.from_tensor(down.view(-1, width), [COLUMNS, width // pieces], layout)
    layersim_experts_narrow_down[len(tiles), size // strip](
        *(hidden, hidden_scales, matrix, down_scales, order, tiles, out, strip // COLUMNS),
        *(held, len(order) // len(out), size, pieces, 3 if pieces == 4 else 4, rows, out.ndim == 2),
        num_warps=WARPS,
    )
