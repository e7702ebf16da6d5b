"""What can be told about vLLM's experts and KDA without a GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch

import layersim
from layersim.backends import find_backend
from layersim.backends.selection import select
from layersim.backends.vllm import gdn
from layersim.backends.vllm.tile_files import untuned_note
from layersim.ops import OPS
from layersim.spec.calls import Shape
from layersim.spec.cards import CARDS, Card
from layersim.spec.request.options import make_request
from layersim.spec.request.presets import Preset
from layersim.step.setup import plan_for
from tests.backends.test_families import chosen
from tests.ops.compare import sampler

H200 = CARDS["h200"]
EXPERTS = Preset("experts", {"moe": ("vllm_cutlass", "vllm")})


@pytest.mark.parametrize(
    ("dtype", "backends", "expected"),
    [
        ("fp8-row", {}, "moe_summed=vllm_cutlass"),
        ("fp8-row", {"moe": "vllm"}, "moe_fp8=vllm"),
        ("fp8-row", {"moe_fp8": "my.kernels:experts"}, "moe_fp8=my.kernels:experts"),
        ("fp8-tensor", {}, "moe_fp8=vllm"),
        ("fp8", {}, "moe_fp8=vllm"),
        ("bf16", {}, "moe=vllm"),
    ],
)
def test_only_row_scales_get_the_cutlass_experts(dtype, backends, expected):
    found = chosen("qwen35-35b", dtype, EXPERTS, **backends)
    assert {each for each in found if each.startswith("moe")} == {expected, "moe_sum=torch"}


def test_the_cutlass_experts_are_refused_for_other_scales():
    with pytest.raises(layersim.LayersimError, match=r"vllm_cutlass is for moe_summed, but .* the calls are moe_fp8"):
        chosen("qwen35-35b", "fp8", moe="vllm_cutlass")


@pytest.mark.parametrize(("backend", "rows"), [("vllm_cutlass", 1), ("vllm", 8)])
def test_a_tokens_choices_are_summed_once(backend, rows):
    plan = plan_for(make_request("qwen35-35b", dtype="fp8-row"), H200, EXPERTS, {"moe": backend})
    assert {call.shape["top_k"] for call in plan.calls if call.op == "moe_sum"} == {rows}


def test_pytorch_takes_the_place_of_the_cutlass_experts_where_vllm_is_missing():
    plan = plan_for(make_request("qwen35-35b", dtype="fp8-row"), H200, EXPERTS, {})
    found = select(plan.calls, H200, EXPERTS, {}, lambda b: "missing" if b.library.name == "vllm" else None, True)
    assert found.choice["moe", "moe_summed"] == "torch"


@pytest.mark.parametrize(
    ("gpu", "dtype", "tp", "missing"),
    [
        ("h200", "bf16", 2, "E=256,N=512,device_name=NVIDIA_H200.json"),
        ("h100", "bf16", 2, None),
        ("h200", "fp8", 4, None),
        ("h200", "fp8-tensor", 4, "E=256,N=256,device_name=NVIDIA_H200,dtype=fp8_w8a8.json"),
        ("h100", "fp8", 4, "E=256,N=256,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128,128].json"),
    ],
)
def test_an_estimate_names_the_tile_file_that_vllm_lacks(gpu, dtype, tp, missing):
    notes = layersim.simulate("qwen35-122b", gpu=gpu, dtype=dtype, tp=tp).notes
    expected = [f"vllm's experts use default tiles: no {missing}"] if missing else []
    assert [note for note in notes if "tiles" in note] == expected


def test_nothing_is_claimed_about_the_tile_files_of_other_cards_and_versions():
    shape = Shape.of(8, held=3, width=96)
    assert untuned_note(shape, H200, "0.26.0")
    assert not untuned_note(shape, H200, "0.27.0")
    assert not untuned_note(shape, Card("b200", "NVIDIA B200"), "0.26.0")


def test_kda_is_refused_past_its_offsets():
    def refusal(tokens):
        shape = Shape.of(tokens, (tokens,), key_heads=16, value_heads=32, key_dim=128, value_dim=128)
        return find_backend("kda", "vllm").why_not_shapes([shape])

    # Each chunk of 64 tokens has 32 x 128 x 128 values of state.
    assert refusal(2**18 - 1) is None
    assert "32-bit offsets" in refusal(2**18)


def test_kda_hands_vllm_a_key_head_for_each_value_head_and_beta_after_its_sigmoid(monkeypatch):
    def scan(q, k, v, raw_g, beta, A_log, g_bias, initial_state, **options):
        assert (q.shape, k.shape, beta.dtype) == (raw_g.shape, raw_g.shape, torch.float32)
        out, state = op.reference(q[0], k[0], v[0], raw_g[0], beta[0].logit(), A_log, g_bias, initial_state, args[-1])
        return out[None], state

    op = OPS["kda"]
    args = op.sample(Shape.of(9, (4, 5), key_heads=2, value_heads=4, key_dim=8, value_dim=12), sampler())
    module = SimpleNamespace(chunk_kda_with_fused_gate=scan)
    monkeypatch.setitem(sys.modules, "vllm.third_party.flash_linear_attention.ops.kda", module)
    monkeypatch.setattr(gdn, "_tune_for", lambda op: None)
    torch.testing.assert_close(gdn.kda.__wrapped__(*args), op.reference(*args))


def test_gdn_and_kda_keep_their_own_tiles_in_either_order(monkeypatch):
    depths = [SimpleNamespace(num_stages=stages) for stages in (2, 3, 2, 4)]
    scan, solve = (SimpleNamespace(keys=["H", "BT"], configs=depths) for _ in range(2))
    ops = SimpleNamespace(
        chunk_delta_h=SimpleNamespace(chunk_gated_delta_rule_fwd_kernel_h_blockdim64=SimpleNamespace(fn=scan)),
        solve_tril=SimpleNamespace(merge_16x16_to_64x64_inverse_kernel=SimpleNamespace(fn=solve)),
    )
    monkeypatch.setitem(sys.modules, "vllm.third_party.flash_linear_attention.ops", ops)
    monkeypatch.setattr(gdn, "_shared_tuners", gdn.once(gdn._shared_tuners.__wrapped__))
    for op, keys, candidates in [("gdn", 2, 2), ("kda", 3, 4), ("kda", 3, 4), ("gdn", 2, 2)]:
        gdn._tune_for(op)
        assert (len(scan.keys), len(solve.keys), len(scan.configs), solve.configs) == (keys, keys, candidates, depths)


def test_triton_attention_splits_the_contexts_of_few_sequences(monkeypatch):
    seen = {}
    kernel = SimpleNamespace(unified_attention=lambda q, k, v, out, **settings: seen.update(settings))
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.ops.triton_unified_attention", kernel)
    backend = find_backend("attention_decode", "vllm_triton")
    few, many = (Shape.of(n, (1,) * n, (40,) * n, heads=32, kv_heads=16, head_dim=32, window=24) for n in (8, 16))
    backend.run(*OPS["attention_decode"].sample(few, sampler()))
    assert (seen["window_size"], seen["seq_threshold_3D"]) == ((23, 0), 8)
    assert seen["softmax_segm_output"].shape == (8, 32, 16, 32)
    assert [backend.path(shape)[0] for shape in (few, many)] == ["segments", ""]
