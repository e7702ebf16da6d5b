"""The experts' second GEMM, in bf16 or block FP8, which adds each row to its token's sum in the L2 cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from layersim.kernels.launch import dividing

ADD = tl.constexpr("""{
.reg .pred live;
.reg .b32 a, b, c, d;
setp.ne.b32 live, $2, 0;
cvt.rn.bf16x2.f32 a, $4, $3;
cvt.rn.bf16x2.f32 b, $6, $5;
cvt.rn.bf16x2.f32 c, $8, $7;
cvt.rn.bf16x2.f32 d, $10, $9;
@live red.relaxed.gpu.global.add.noftz.v4.bf16x2 [$1], {a, b, c, d};
mov.b32 $0, 0;
}""")
STORE = tl.constexpr(ADD.value.replace("red.relaxed.gpu.global.add.noftz.v4.bf16x2", "st.global.v4.b32"))


class Tiling(NamedTuple):
    columns: int
    depth: int
    strip: int
    """The columns that one program takes in turn."""
    warps: int
    stages: int
    direct: bool = True
    half: bool = True
    maxnreg: int | None = None
    tma: bool = True


def tiling_for(rows: int, width: int, fp8: bool) -> Tiling:
    if fp8:
        return Tiling(64, width, 1024, 4, 3) if width <= 256 else Tiling(128, 128, 512, 8, 4)
    if rows < 128:
        return Tiling(128, 64, 512, 4, 3)
    return Tiling(64, width, 1024, 8, 3) if width in (64, 128, 256) else Tiling(256, 64, 1024, 8, 4)


@triton.jit
def _emit(target: tl.tensor, live: tl.tensor, total: tl.tensor, DIRECT: tl.constexpr, SUMMED: tl.constexpr) -> None:
    ROWS: tl.constexpr = total.shape[0]
    COLUMNS: tl.constexpr = total.shape[1]
    if DIRECT:
        eights = tl.reshape(
            tl.permute(tl.reshape(total, [ROWS, COLUMNS // 32, 4, 4, 2]), [0, 1, 3, 2, 4]),
            [ROWS, COLUMNS // 8, 2, 2, 2],
        )
        even, odd = tl.split(eights)
        v04, v26 = tl.split(even)
        v15, v37 = tl.split(odd)
        v0, v4 = tl.split(v04)
        v2, v6 = tl.split(v26)
        v1, v5 = tl.split(v15)
        v3, v7 = tl.split(v37)
        places = target[:, None] + tl.arange(0, COLUMNS // 8)[None, :] * 8
        tl.inline_asm_elementwise(
            ADD if SUMMED else STORE,
            "=r,l,r,f,f,f,f,f,f,f,f",
            [places.to(tl.int64), live.to(tl.int32)[:, None], v0, v1, v2, v3, v4, v5, v6, v7],
            tl.int32,
            False,
            1,
        )
    elif SUMMED:
        tl.atomic_add(
            target[:, None] + tl.arange(0, COLUMNS)[None, :], total.to(tl.bfloat16), live[:, None], sem="relaxed"
        )
    else:
        tl.store(target[:, None] + tl.arange(0, COLUMNS)[None, :], total, live[:, None])


@triton.jit
def _part(
    down: tl.tensor,
    row: int,
    step: int,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DIRECT: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    if not TMA:
        n = tl.arange(0, COLUMNS)
        if DIRECT:
            n = n // 32 * 32 + n % 8 // 2 * 8 + n % 32 // 8 * 2 + n % 2
        part = tl.load(down + row.to(tl.int64) * WIDTH + step + (n[:, None] * WIDTH + tl.arange(0, DEPTH)[None, :]))
    elif DIRECT:
        part = tl.reshape(down.load([row // 32, 0, 0, 0, step]), [COLUMNS, DEPTH])
    else:
        part = down.load([row, step])
    return tl.trans(part)


@triton.jit
def _tile(
    operands: tl.tuple,
    tile: tl.tuple,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: int,
    DIRECT: tl.constexpr,
    TMA: tl.constexpr,
    SUMMED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    hidden, hidden_scales, down, down_scales, order, out = operands
    expert, start, rows, column = tile
    row, matrix_row = tl.arange(0, ROWS), expert * HIDDEN + column
    live, place = row < rows, (start + row).to(tl.int64)
    choice = tl.load(order + place, live, 0)
    target = out + (choice // TOP_K if SUMMED else choice).to(tl.int64) * HIDDEN + column
    BLOCKS: tl.constexpr = WIDTH // 128
    if hidden_scales is None:
        inputs = hidden + place[:, None] * WIDTH + tl.arange(0, DEPTH)[None, :]
        if DEPTH == WIDTH:
            held = tl.load(inputs, live[:, None], 0.0)
            for turn in range(SPAN):
                part = _part(down, matrix_row + turn * COLUMNS, 0, WIDTH, COLUMNS, DEPTH, DIRECT, TMA)
                _emit(target + turn * COLUMNS, live, tl.dot(held, part), DIRECT, SUMMED)
        else:
            for turn in tl.range(SPAN, flatten=True):
                total = tl.zeros([ROWS, COLUMNS], tl.float32)
                for step in range(0, WIDTH, DEPTH):
                    part = _part(down, matrix_row + turn * COLUMNS, step, WIDTH, COLUMNS, DEPTH, DIRECT, TMA)
                    total = tl.dot(tl.load(inputs + step, live[:, None], 0.0), part, total)
                _emit(target + turn * COLUMNS, live, total, DIRECT, SUMMED)
    else:
        inputs = hidden + place[:, None] * WIDTH + tl.arange(0, 128)[None, :]
        if DEPTH == WIDTH:
            held, scales = (), ()  # type: tuple, tuple
            for block in tl.static_range(BLOCKS):
                held += (tl.load(inputs + block * 128, live[:, None], 0.0),)
                scales += (tl.load(hidden_scales + place * BLOCKS + block, live, 0.0),)
            for turn in range(SPAN):
                first = matrix_row + turn * COLUMNS
                for block in tl.static_range(BLOCKS):
                    scale = scales[block] * tl.load(down_scales + first // 128 * BLOCKS + block)
                    product = tl.dot(held[block], _part(down, first, block * 128, WIDTH, COLUMNS, 128, DIRECT, TMA))
                    if block == 0:
                        total = product * scale[:, None]
                    else:
                        total += product * scale[:, None]
                _emit(target + turn * COLUMNS, live, total, DIRECT, SUMMED)
        else:
            for turn in tl.range(SPAN, flatten=True):
                first, total = matrix_row + turn * COLUMNS, tl.zeros([ROWS, COLUMNS], tl.float32)
                for block in range(BLOCKS):
                    scale = tl.load(hidden_scales + place * BLOCKS + block, live, 0.0) * tl.load(
                        down_scales + first // 128 * BLOCKS + block
                    )
                    part = _part(down, first, block * 128, WIDTH, COLUMNS, 128, DIRECT, TMA)
                    total += tl.dot(tl.load(inputs + block * 128, live[:, None], 0.0), part) * scale[:, None]
                _emit(target + turn * COLUMNS, live, total, DIRECT, SUMMED)


@triton.jit
def layersim_prefill_experts_down(
    hidden: tl.tensor,
    hidden_scales: tl.tensor,
    down: tl.tensor,
    down_scales: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    span: int,
    HELD: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DIRECT: tl.constexpr,
    HALF: tl.constexpr,
    TMA: tl.constexpr,
    SUMMED: tl.constexpr,
) -> None:
    entry = tiles + tl.program_id(0) * 3
    expert, start, rows = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    operands = hidden, hidden_scales, down, down_scales, order, out
    tile = expert, start, rows, tl.program_id(1) * span * COLUMNS
    if (rows > 0) & (expert < HELD):
        if HALF and rows <= ROWS // 2:
            _tile(operands, tile, TOP_K, HIDDEN, WIDTH, COLUMNS, DEPTH, span, DIRECT, TMA, SUMMED, ROWS // 2)
        else:
            _tile(operands, tile, TOP_K, HIDDEN, WIDTH, COLUMNS, DEPTH, span, DIRECT, TMA, SUMMED, ROWS)


def add_down(
    hidden: Tensor,
    hidden_scales: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    order: Tensor,
    tiles: Tensor,
    rows: int,
    out: Tensor,
    tiling: Tiling | None = None,
) -> None:
    held, size, width = down.shape
    tiling = tiling or tiling_for(rows, width, down_scales is not None)
    columns, depth = dividing(size, most=tiling.columns), tiling.depth if down_scales is None else 128
    span = next(span for span in range(tiling.strip // columns, 0, -1) if size // columns % span == 0)
    matrix = down
    if tiling.tma and tiling.direct:
        strides = [32 * width, 2 * width, 8 * width, width, 1]
        matrix = TensorDescriptor(down, [held * size // 32, 4, 4, 2, width], strides, [columns // 32, 4, 4, 2, depth])
    elif tiling.tma:
        matrix = TensorDescriptor.from_tensor(down.view(-1, width), [columns, depth])
    layersim_prefill_experts_down[len(tiles), size // (span * columns)](
        *(hidden, hidden_scales, matrix, down_scales, order, tiles, out, span),
        *(held, len(order) // len(out), size, width, rows, columns, tiling.depth),
        *(tiling.direct, tiling.half and rows > 64, tiling.tma, out.ndim == 2),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=tiling.maxnreg,
    )
