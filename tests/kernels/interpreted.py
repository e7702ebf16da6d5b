"""The kernels' logic under Triton's interpreter. test_interpreter.py runs this file in a process of its own.

The interpreter runs one program after another in NumPy. So it cannot show races or missing barriers, the GPU's
approximate exp, rsqrt and division, or its conversion instructions.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from layersim.backends import find_backend
from layersim.kernels.padded_swiglu_fp8 import padded_swiglu_fp8
from layersim.measure.op.checking import check
from layersim.ops import OPS
from layersim.spec.calls import Shape
from layersim.spec.cards import CPU
from tests.kernels import producers
from tests.ops.compare import sampler

TYPES = {
    tl.float32: (torch.float32, np.int32),
    tl.bfloat16: (torch.bfloat16, np.int16),
    tl.float8e4nv: (torch.float8_e4m3fn, np.uint8),
}
RAGGED = (1, 2, 3, 31, 32, 33, 70, 1, 2)
PREFIXES = [(0,) * len(RAGGED), (5, 1, 9, 0, 2, 7, 40, 0, 0)]
CASES = [
    *(
        ("norm", Shape.of(5, hidden=hidden, residual=residual, zero_centered=zero_centered))
        for hidden, residual, zero_centered in [(3072, True, True), (64, False, True), (100, True, False)]
    ),
    *(("swiglu", Shape.of(19, width=width)) for width in (256, 4352, 2048, 50)),
    *(("gated_norm", Shape.of(19, heads=heads, dim=dim)) for heads, dim in [(16, 128), (3, 40), (1, 4096)]),
    *(
        ("moe_sum", Shape.of(7, hidden=hidden, top_k=top_k, shared=shared))
        for hidden, top_k, shared in [(3072, 8, True), (1100, 10, False), (64, 1, True)]
    ),
    *(
        ("gdn_inputs", Shape.of(19, key_heads=keys, key_dim=key_dim, value_heads=values, value_dim=value_dim))
        for keys, key_dim, values, value_dim in [(4, 128, 16, 128), (1, 24, 3, 40), (3, 64, 6, 32)]
    ),
    *(
        ("conv", Shape.of(sum(RAGGED), RAGGED, prefixes, channels=channels, width=width))
        for channels, width in [(200, 4), (128, 2), (24, 8)]
        for prefixes in PREFIXES
    ),
    *(("gelu", Shape.of(5, width=width, gated=gated)) for width, gated in [(1100, True), (4304, False)]),
]
SCALINGS = [{"by_row": row, "by_block": block} for row, block in [(False, False), (True, False), (False, True)]]
NORMS = [
    {"residual": True, "gate": True, "weight": False, "gamma": True, "beta": True, "centered": False},
    {"residual": True, "gate": False, "weight": True, "gamma": False, "beta": True, "centered": True},
    {"residual": False, "gate": False, "weight": False, "gamma": True, "beta": True, "centered": True},
    {"residual": False, "gate": False, "weight": True, "gamma": False, "beta": False, "centered": False},
]
LOOSER_CASES = [
    *(
        ("norm_fp8", Shape.of(5, hidden=384, residual=keep, zero_centered=True, **scaling, keep=keep))
        for scaling in SCALINGS
        for keep in (False, True)
    ),
    *(("swiglu_fp8", Shape.of(3, width=width, **scaling)) for scaling in SCALINGS for width in (256, 4352)),
    *((op, Shape.of(5, batch=2, dim=200, **norm)) for op in ("adaptive_norm", "padded_norm") for norm in NORMS),
    *(("padded_gelu", Shape.of(17, batch=2, dim=1100, gated=gated)) for gated in (False, True)),
    *((op, Shape.of(3, batch=2, dim=200)) for op in ("padded_swiglu", "padded_quantize")),
    *(
        ("moe", Shape.of(tokens, hidden=hidden, width=width, experts=experts, held=held, top_k=top_k))
        for tokens, hidden, width, experts, held, top_k in [
            (1, 64, 64, 8, 8, 2),
            (40, 192, 128, 16, 4, 3),
            (360, 256, 64, 7, 7, 3),
            (150, 128, 512, 4, 2, 2),
            (150, 192, 256, 4, 3, 2),
        ]
    ),
]


@pytest.fixture(autouse=True)
def round_to_nearest_even(monkeypatch):
    """The interpreter's own conversions truncate to bf16, and mishandle ties, carries and subnormals of e4m3."""

    def convert(data, source, target, rounding):
        bits = torch.from_numpy(np.array(data).view(TYPES[source][1]).reshape(-1))
        converted = bits.view(TYPES[source][0]).to(TYPES[target][0])
        return converted.view(torch.uint8).numpy().view(TYPES[target][1]).reshape(data.shape)

    def dot(self, a, b, total, *precision):
        """Its own would multiply the bits of bf16 values as integers."""
        a, b = (convert(x.data, x.dtype.scalar, tl.float32, None).view(np.float32) for x in (a, b))
        return interpreter.TensorHandle(a @ b + total.data, total.dtype.scalar)

    def splat(self, block, scalar):
        """Its own would turn a comparison's result into integers, which Triton 3.9 refuses as a mask."""
        is_mask = scalar.data.dtype == np.bool_
        return own_splat(self, block, interpreter.TensorHandle(scalar.data, tl.int1) if is_mask else scalar)

    own_splat = interpreter.InterpreterBuilder.create_splat
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_splat", splat)
    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


@pytest.fixture(autouse=True)
def without_idle_work(monkeypatch):
    """The interpreter works out overflow checks that it then drops, and sets itself up again for each inner call."""
    builder, set_up = interpreter.interpreter_builder, set()
    own_launch, own_call = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__

    def launch(self, *args, **kwargs):
        set_up.clear()
        return own_launch(self, *args, **kwargs)

    def call(self, *args, **kwargs):
        if self.fn in set_up:
            return self.rewrite()(*args, **kwargs)
        set_up.add(self.fn)
        return own_call(self, *args, **kwargs)

    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)


def assert_matches(name, make_arguments):
    """Value by value, to one rounding of the result's type, against the reference in fp32."""
    op, args, before = OPS[name], make_arguments(), make_arguments()
    wide = tuple(arg.float().clone() if isinstance(arg, torch.Tensor) else arg for arg in before)
    result, like = find_backend(name, "triton").run(*args), op.outputs(*before)
    expected = op.comparable(wide, op.reference(*wide))
    for got, wanted, form in zip(op.comparable(args, result), expected, op.comparable(before, like), strict=True):
        assert got.dtype == form.dtype
        assert got.is_contiguous()
        rtol, atol = (2**-8 + 1e-5, 2e-6) if got.dtype == torch.bfloat16 else (2e-5, 1e-30)
        torch.testing.assert_close(got.float(), wanted, rtol=rtol, atol=atol)
    for position, (arg, original) in enumerate(zip(args, before, strict=True)):
        if isinstance(arg, torch.Tensor) and position not in op.updates + op.consumes:
            assert torch.equal(arg, original)


@pytest.mark.parametrize(("name", "shape"), CASES, ids=str)
def test_a_kernel_matches_its_reference(name, shape):
    assert_matches(name, lambda: OPS[name].sample(shape, sampler(torch.bfloat16)))


@pytest.mark.parametrize(("name", "shape"), {name: shape for name, shape in reversed(CASES)}.items(), ids=str)
def test_inputs_may_be_slices_of_wider_rows(name, shape):
    def arguments():
        args = list(OPS[name].sample(shape, sampler(torch.bfloat16)))
        for position in OPS[name].per_token[name == "moe_sum" :]:
            arg = args[position]
            args[position] = torch.nn.functional.pad(arg, (0, 8 + position))[..., : arg.shape[-1]]
        return args

    assert_matches(name, arguments)


@pytest.mark.parametrize(("name", "shape"), LOOSER_CASES, ids=str)
def test_a_kernel_that_rounds_on_the_way_passes_verify(name, shape, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    verdict = check(name, "triton", [shape], CPU)
    assert verdict.status == "passed", verdict.reason


def poisoned(like, *size, dtype=None, device=None):
    """So that a row which no program writes cannot pass as zeros, even if a kernel multiplies it by zero."""
    dtype = dtype or like.dtype
    return torch.empty(*size).fill_(torch.nan if dtype.is_floating_point else 77).to(dtype)


def test_gates_keep_their_precision_far_from_zero():
    def arguments():
        shape = Shape.of(64, key_heads=1, key_dim=16, value_heads=2, value_dim=16)
        qkv, ba, *rest = OPS["gdn_inputs"].sample(shape, sampler(torch.bfloat16))
        return qkv, ba * 15, *rest

    assert_matches("gdn_inputs", arguments)


def test_conv_does_not_depend_on_the_order_of_its_programs(monkeypatch):
    builder = interpreter.interpreter_builder
    forwards = builder.set_grid_idx
    monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z: forwards(builder.grid_dim[0] - 1 - x, y, z))
    shape = Shape.of(sum(RAGGED), RAGGED, PREFIXES[1], channels=200, width=4)
    assert_matches("conv", lambda: OPS["conv"].sample(shape, sampler(torch.bfloat16)))


@pytest.mark.parametrize("shape", [*producers.SHAPES.values(), (3, 1, 100, 4), (2, 5, 64, 5)], ids=str)
@pytest.mark.parametrize("checked", [producers.check_norm, producers.check_swiglu])
def test_a_producer_matches_the_eager_formula_and_zeroes_its_padding(checked, shape):
    checked(*shape)


def test_a_producer_clamps_but_does_not_hide_nan():
    gate, up, scale, out = producers.swiglu_arguments(1, 1, 3, 1)
    gate.fill_(10)
    up.copy_(torch.tensor([1e4, -1e4, torch.nan]))
    got = padded_swiglu_fp8(gate, up, scale, out).float()
    torch.testing.assert_close(got, torch.tensor([[448, -448, torch.nan]]), equal_nan=True)


def far_apart(tensor):
    """The same rows, the last of them over 2**31 values in. The pages between are never touched, so cost nothing."""
    stride = 2**31 // (len(tensor) - 2)
    return torch.empty_strided(tensor.shape, (stride, *tensor.stride()[1:]), dtype=tensor.dtype).copy_(tensor)


@pytest.mark.parametrize(
    ("op", "shape", "position"),
    [
        ("norm", Shape.of(34, hidden=64, residual=False, zero_centered=True), 0),
        ("swiglu", Shape.of(34, width=64), 0),
        ("swiglu_fp8", Shape.of(34, width=128, by_row=True, by_block=False), 0),
        ("gelu", Shape.of(34, width=64, gated=True), 0),
        ("gated_norm", Shape.of(34, heads=2, dim=32), 1),
        ("moe_sum", Shape.of(34, hidden=64, top_k=2, shared=True), 1),
        ("gdn_inputs", Shape.of(34, key_heads=1, key_dim=32, value_heads=2, value_dim=32), 0),
        ("conv", Shape.of(34, (34,), (0,), channels=64, width=4), 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rows_past_32_bit_offsets_are_read(op, shape, position):
    near, far = (list(OPS[op].sample(shape, sampler(torch.bfloat16))) for _ in range(2))
    far[position] = far_apart(far[position])
    run = find_backend(op, "triton").run
    torch.testing.assert_close(run(*far), run(*near), rtol=0, atol=0)
