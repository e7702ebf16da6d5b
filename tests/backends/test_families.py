"""A backend that is chosen for an op serves those of its variants that it has."""

import importlib

import pytest

from layersim.backends.selection import checked_names, select
from layersim.spec.cards import CARDS, CPU
from layersim.spec.errors import LayersimError
from layersim.spec.request.options import make_request
from layersim.spec.request.presets import Preset, load_preset
from layersim.spec.results.comparison import OpRanking
from layersim.step.setup import make_setup, plan_for


def chosen(model, dtype, preset="vllm", **backends):
    preset, card, overrides = (
        load_preset(preset) if isinstance(preset, str) else preset,
        CARDS["h200"],
        checked_names(backends),
    )
    plan = plan_for(make_request(model, dtype=dtype), card, preset, overrides)
    selection = select(plan.calls, card, preset, overrides, lambda backend: None)
    return {f"{op}={name}" for (_, op), name in selection.choice.items()} | set(selection.warnings)


def test_the_vllm_preset_fuses_row_scales_and_leaves_blocks_to_deep_gemm():
    rows, blocks = chosen("qwen35-9b", "fp8-row"), chosen("qwen35-9b", "fp8")
    assert {"linear_fp8=vllm", "linear=torch", "norm_fp8=compile", "swiglu_fp8=compile"} <= rows
    assert not {"quantize=vllm", "norm=compile"} & rows
    assert {"linear_fp8=deep_gemm", "quantize=vllm", "norm=compile", "swiglu=compile"} <= blocks


def test_a_backend_without_a_fused_kernel_runs_with_a_quantiser_after_it():
    assert {"norm=liger", "quantize=vllm", "swiglu_fp8=compile"} <= chosen("qwen35-9b", "fp8-row", norm="liger")
    # vLLM's fused norm cannot also feed the GDN block's bf16 projection.
    assert {"norm=vllm", "norm_fp8=vllm", "quantize=vllm"} <= chosen("qwen35-9b", "fp8", norm="vllm")
    assert {"norm=my.kernels:norm", "quantize=vllm"} <= chosen("qwen35-9b", "fp8-row", norm="my.kernels:norm")


def test_a_gemm_backend_serves_the_fp8_projections_only():
    assert {"linear_fp8=sgl_kernel", "linear=torch"} <= chosen("qwen35-9b", "fp8-row", linear="sgl_kernel")
    assert {"linear_fp8=torch", "linear=torch"} <= chosen("qwen35-9b", "fp8", linear="torch")


def test_the_sglang_preset_runs_sglangs_triton_conv_and_scan():
    found = chosen("qwen35-35b", "fp8-row", "sglang")
    assert {"conv=sglang", "gdn=sglang", "route=sglang", "quantize=sgl_kernel", "linear_fp8=sgl_kernel"} <= set(found)


@pytest.mark.parametrize(
    ("model", "dtype", "backends", "cause"),
    [
        ("qwen35-9b", "bf16", {"linear": "deep_gemm"}, "is for linear_fp8, but .* can be torch"),
        ("qwen35-9b", "fp8-row", {"linear": "deep_gemm"}, "it needs --dtype fp8; --backend linear= can be vllm"),
        ("qwen35-35b", "fp8", {"moe": "triton_decode"}, "is for moe, but .* the calls are moe_fp8"),
        ("pi0", "bf16", {"attention": "vllm"}, "the calls are open_attention"),
    ],
)
def test_a_named_backend_that_would_not_run_is_refused(model, dtype, backends, cause):
    with pytest.raises(LayersimError, match=cause):
        chosen(model, dtype, **backends)


def test_a_preset_that_lacks_a_variant_says_what_stands_in():
    found = chosen("qwen35-35b", "fp8", Preset("mine", {"moe": ("triton_decode",)}))
    assert "preset mine has no backend for some of this step's ops. In its place: moe_fp8=torch" in found


def test_a_tuned_preset_gives_the_step_that_was_timed(tmp_path, monkeypatch):
    tuning = importlib.import_module("layersim.studies.tune")
    timed = []
    monkeypatch.setattr(
        tuning, "rank_backends", lambda *args, **options: ([OpRanking("norm", "torch", "compile", ())], [])
    )
    monkeypatch.setattr(tuning, "run_comparison", lambda candidates, *args: timed.append(candidates[1].setup))
    tuning.tune("tiny", dtype="fp8-row", device="cpu", output=tmp_path / "tuned.yaml")
    again = make_setup(make_request("tiny", dtype="fp8-row", preset=tmp_path / "tuned.yaml"), CPU)
    assert (again.plan.calls, again.choice) == (timed[0].plan.calls, timed[0].choice)
    assert again.choice["moe", "norm"] == "compile"
