"""What an op says about itself agrees with what its reference does."""

import pytest
import torch
from torch import Tensor

from layersim.measure.op.inputs import shape_of
from layersim.ops import OPS, find_op
from layersim.spec.calls import Shape
from layersim.spec.errors import LayersimError
from tests.ops import decode_cases, family_cases, four_bit_cases, mixer_cases
from tests.ops.compare import sampler

GDN = {"key_heads": 2, "value_heads": 4, "key_dim": 8, "value_dim": 12}
STATE = {"heads": 4, "value_dim": 12, "key_dim": 8}
HEADS = {"heads": 6, "kv_heads": 2, "head_dim": 16}
NORM = {"batch": 2, "dim": 24, "residual": True, "gate": True, "weight": False, "gamma": True, "beta": True}
CASES = [
    ("embedding", {"hidden": 24}),
    ("norm", {"hidden": 24, "residual": True, "zero_centered": True}),
    ("norm", {"hidden": 24, "residual": False, "zero_centered": False}),
    ("linear", {"inputs": 24, "outputs": 40}),
    ("conv", {"channels": 24, "width": 4}),
    ("gdn_inputs", GDN),
    ("state_load", STATE),
    ("gdn", GDN),
    ("state_store", STATE),
    ("state_carry", STATE),
    ("attention", HEADS | {"gathered": True}),
    ("conv", {"channels": 24, "width": 4, "no_cache": True, "halo": True}),
    ("gated_norm", {"heads": 4, "dim": 12}),
    ("rotary", HEADS | {"rotary_dim": 4, "gated": True, "normed": True, "zero_centered": True}),
    ("rotary", HEADS | {"rotary_dim": 16, "gated": False, "normed": False, "zero_centered": False}),
    ("kv_cache", {"kv_heads": 2, "head_dim": 16}),
    ("attention", HEADS),
    ("attention_gate", {"heads": 6, "head_dim": 16}),
    ("swiglu", {"width": 24}),
    ("route", {"experts": 8, "top_k": 3, "renormalize": True}),
    ("route", {"experts": 8, "top_k": 3, "renormalize": False}),
    ("moe", {"hidden": 24, "width": 16, "experts": 8, "held": 8, "top_k": 3}),
    ("moe", {"hidden": 24, "width": 16, "experts": 8, "held": 2, "top_k": 3}),
    ("moe_sum", {"hidden": 24, "top_k": 3, "shared": True}),
    ("moe_sum", {"hidden": 24, "top_k": 3, "shared": False}),
    ("last_tokens", {"hidden": 24}),
    *(
        (name, dims | {"by_row": scaling == "row", "by_block": scaling == "block"})
        for scaling in ("tensor", "row", "block")
        for name, dims in [
            ("quantize", {"width": 256}),
            ("linear_fp8", {"inputs": 256, "outputs": 384, "bias": scaling == "row"}),
            ("moe_fp8", {"hidden": 256, "width": 128, "experts": 4, "held": 2, "top_k": 2}),
            ("moe_summed", {"hidden": 256, "width": 128, "experts": 4, "held": 2, "top_k": 2}),
            ("norm_fp8", {"hidden": 256, "residual": True, "zero_centered": True, "keep": scaling == "row"}),
            ("swiglu_fp8", {"width": 256}),
            ("gated_norm_fp8", {"heads": 4, "dim": 64}),
            ("attention_gate_fp8", {"heads": 4, "head_dim": 64}),
        ]
    ),
    *mixer_cases.CASES,
    *four_bit_cases.CASES,
    *family_cases.CASES,
    *((name, {"hidden": 24, "vocab": 50}) for name in ("embedding", "loss")),
    ("conv", {"channels": 24, "width": 4, "bias": True, "no_cache": True}),
    ("row_conv", {"channels": 24, "width": 4, "bias": False}),
    *((name, GDN) for name in ("row_gdn_inputs", "row_gdn")),
    *(("optimizer", {"masters": masters}) for masters in (False, True)),
    *((name, {}) for name in ("autograd", "accumulate")),
    ("token_shift", {"hidden": 24, "no_cache": True}),
    ("swiglu_pair", {"width": 24}),
    ("linear_fp8_dynamic", {"inputs": 32, "outputs": 48, "by_row": False, "by_block": False}),
    ("linear_fp8_dynamic", {"inputs": 32, "outputs": 48, "by_row": True, "by_block": False, "bias": True}),
    ("linear", {"inputs": 24, "outputs": 40, "bias": True}),
    *((name, NORM | {"centered": centered}) for name in ("adaptive_norm", "padded_norm") for centered in (False, True)),
    *(("gelu", {"width": 24, "gated": gated}) for gated in (False, True)),
    *(("padded_gelu", {"batch": 2, "dim": 24, "gated": gated}) for gated in (False, True)),
    *((name, {"batch": 2, "dim": 24}) for name in ("padded_swiglu", "padded_quantize")),
    *((name, {"width": 24}) for name in ("silu", "concat", "flow_loss")),
    ("concat", {"width": 24, "batch": 3}),
    ("open_attention", {"batch": 2, "keys": 9, **HEADS, "masked": True, "causal": False}),
    ("open_attention", {"batch": 1, "keys": 23, **HEADS, "masked": False, "causal": True}),
    ("kv_cache", {"kv_heads": 2, "head_dim": 16, "kv_fp8": True}),
    ("attention", HEADS | {"kv_fp8": True}),
    ("step_inputs", {}),
    ("sample", {"vocab": 50}),
    ("sample", {"vocab": 50, "draft": True}),
    ("join", {"width": 24}),
    ("shared_gate", {"hidden": 24}),
]
ALL_CASES = CASES + decode_cases.CASES
EVERY_OP = pytest.mark.parametrize(("name", "dims"), ALL_CASES, ids=[name for name, _ in ALL_CASES])


def ragged(dims):
    return Shape.of(23, (1, 17, 5), (4, 0, 20), **dims)


def workload(name, dims):
    return decode_cases.padded(dims) if (name, dims) in decode_cases.CASES else ragged(dims)


def layouts(result):
    results = result if isinstance(result, tuple) else (result,)
    return [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in results]


def test_the_cases_cover_every_op():
    assert {name for name, _ in ALL_CASES} == set(OPS)


@EVERY_OP
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_outputs_have_the_shapes_and_dtypes_of_the_reference(name, dims, dtype):
    op = OPS[name]
    args = op.sample(workload(name, dims), sampler(dtype))
    assert layouts(op.outputs(*args)) == layouts(op.reference(*args))


@pytest.mark.parametrize(("name", "dims"), CASES, ids=[name for name, _ in CASES])
def test_a_sample_has_the_shape_asked_for(name, dims):
    op, asked = OPS[name], ragged(dims)
    found = op.shape(*op.sample(asked, sampler()))
    assert dict(found.dims) == dims
    assert found.tokens == (3 if name in ("state_load", "last_tokens") else 23)
    assert found.lengths in ((), asked.lengths)
    assert found.prefixes in ((), asked.prefixes)
    assert op.shape(*op.sample(found, sampler())) == found


@EVERY_OP
def test_the_reference_changes_exactly_the_arguments_that_it_declares(name, dims):
    op = OPS[name]
    args, before = (op.sample(workload(name, dims), sampler()) for _ in range(2))
    op.reference(*args)
    changed = [
        i for i, arg in enumerate(args) if isinstance(arg, Tensor) and not torch.equal(arg.float(), before[i].float())
    ]
    assert tuple(changed) == tuple(at for at in op.updates if args[at] is not None)


@pytest.mark.parametrize(
    ("name", "shape", "flops", "size_bytes"),
    [
        ("linear", Shape.of(10, inputs=20, outputs=30), 12_000, 2 * (200 + 600 + 300)),
        ("norm", Shape.of(10, hidden=20, residual=True), 0, 2 * 4 * 200),
        ("norm", Shape.of(10, hidden=20, residual=False), 0, 2 * 2 * 200),
        ("linear_fp8", Shape.of(10, inputs=20, outputs=30), 12_000, 200 + 600 + 2 * 300),
        ("norm_fp8", Shape.of(10, hidden=20, residual=True, keep=False), 0, 2 * 3 * 200 + 200),
        # Two inputs of 20 rows, and an operand that is padded to 64.
        ("padded_swiglu", Shape.of(20, batch=1, dim=10), 0, 2 * 2 * 200 + 640),
        ("swiglu", Shape.of(10, width=20), 0, 2 * (400 + 200)),
        # The tokens see 6, 7, 8, 1 and 2 keys; there are 5 rows of q and out, and 10 of k and v.
        ("attention", Shape.of(5, (3, 2), (5, 0), **HEADS), 24 * 6 * 2 * 2 * 16, 2 * 16 * (2 * 30 + 2 * 20)),
        # With the window they see 4, 4, 4, 1 and 2, and only 3 of the prefix's keys are read.
        ("attention", Shape.of(5, (3, 2), (5, 0), **HEADS, window=4), 15 * 6 * 2 * 2 * 16, 2 * 16 * (2 * 30 + 2 * 16)),
        # Scores of 12 channels and values of 10. A token has 22 values of q and out for each head, and a key 18 and 4.
        (
            "mla",
            Shape.of(5, (3, 2), (5, 0), heads=3, key_dim=8, rope_dim=4, value_dim=10),
            24 * 3 * 2 * 22,
            2 * (5 * 3 * 22 + 10 * (3 * 18 + 4)),
        ),
        # Scores of 28 channels and values of 24. All heads read the same 28 values of each of 8 keys.
        (
            "mla_decode",
            Shape.of(2, (1, 1), (5, 1), heads=3, kv_rank=24, rope_dim=4),
            8 * 3 * 2 * 52,
            2 * (6 * 52 + 8 * 28),
        ),
        # Three products with the state. q, k, v and out in bf16; two gates and both ends' states in fp32.
        ("gdn", Shape.of(10, (7, 3), **GDN), 10 * 4 * 3 * 2 * 96, 2 * 10 * 128 + 4 * (80 + 4 * 4 * 96)),
        # One token reads only the two experts that it chose.
        ("moe", Shape.of(1, hidden=10, width=5, experts=8, held=8, top_k=2), 600, 2 * (2 * 150 + 10 + 20)),
        # Many tokens read both of the experts held, which get a quarter of the 2,000 choices.
        ("moe", Shape.of(1000, hidden=10, width=5, experts=8, held=2, top_k=2), 150_000, 2 * (300 + 30_000)),
    ],
)
def test_flops_and_bytes_counted_by_hand(name, shape, flops, size_bytes):
    assert OPS[name].flops(shape) == flops
    assert OPS[name].bytes(shape) == pytest.approx(size_bytes)


@pytest.mark.parametrize(
    ("names", "wrong", "reason"),
    [
        (
            "gdn kda comba row_gdn row_gdn_inputs gdn_decode kda_decode",
            {"key_heads": 3},
            "value_heads 4 is no multiple of key_heads 3",
        ),
        ("attention open_attention attention_decode", {"kv_heads": 4}, "heads 6 is no multiple of kv_heads 4"),
        ("ssd ssd_decode", {"groups": 3}, "heads 4 is no multiple of groups 3"),
        ("moe moe_fp8 moe_relu2", {"held": 16}, "held 16 is more than experts [48]"),
        ("rotary", {"rotary_dim": 32}, "rotary_dim 32 is more than head_dim 16"),
        ("quantize swiglu_fp8 moe_fp8", {"width": 192}, "multiples of 128, not 192"),
        ("linear_fp8", {"outputs": 192}, "multiples of 128, not 192"),
        ("gated_norm_fp8 attention_gate_fp8", {"heads": 3}, "multiples of 128, not 192"),
    ],
)
def test_sizes_that_do_not_go_together_are_refused(names, wrong, reason):
    for name in names.split():
        dims = dict(ALL_CASES)[name]  # the last case of an FP8 op has block scales
        lengths = (1 + dims["drafts"],) if OPS[name].decodes else (23,)
        shape_of(name, tuple(dims.items()), lengths)
        with pytest.raises(LayersimError, match=f"{name} cannot have the sizes .*{reason}"):
            shape_of(name, tuple((dims | wrong).items()), lengths)


def test_an_unknown_op_is_refused_with_the_valid_ones():
    assert find_op(" GDN ") is OPS["gdn"]
    with pytest.raises(LayersimError, match="unknown op"):
        find_op("mamba1")
