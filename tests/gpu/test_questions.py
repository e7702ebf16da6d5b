import pytest
from rich.console import Console

import layersim
from layersim.report.terminal.comparison import print_comparison, print_tuning

pytestmark = pytest.mark.gpu


def test_compare_finds_a_real_difference_and_refuses_a_wrong_kernel():
    wrong = "tests.kernels_under_test:ignores_initial_state"
    comparison = layersim.compare("qwen35-2b", backends={"gdn": ["vllm", "flashinfer", wrong]}, rounds=2)
    print_comparison(comparison, Console(width=100))
    _, faster, refused = comparison.variants
    assert faster.op_speedup > 2 > faster.speedup > 1.05
    assert faster.interval[0] > 1
    assert refused.speedup is None
    assert "does not match the reference" in refused.error


def test_the_example_kernel_is_timed_and_can_then_be_estimated():
    backends = {"swiglu": "examples.my_kernels:swiglu"}
    measured = layersim.simulate("qwen35-2b", backends=backends)
    estimated = layersim.simulate("qwen35-2b", backends=backends, gpu=measured.gpu)
    ours, theirs = (next(row for row in result.ops if row.op == "swiglu") for result in (measured, estimated))
    assert [kernel.name for kernel in ours.kernels] == ["my_swiglu_kernel"]
    assert theirs.ms == pytest.approx(ours.ms, rel=0.1)


@pytest.mark.parametrize(
    ("model", "default", "options", "gain"),
    [
        ("qwen35-122b", "vllm", {}, 1.3),
        ("qwen35-122b", "vllm", {"dtype": "fp8"}, 1.7),
        ("qwen35-122b", "vllm", {"mode": "decode", "seqlens": 2048}, 1.3),
        ("qwen35-122b", "vllm", {"mode": "decode", "seqlens": 2048, "batch": 32}, 1.12),
        ("qwen35-35b", "train", {"mode": "train"}, 1.3),
    ],
)
def test_fastest_beats_the_default_preset(model, default, options, gain):
    comparison = layersim.compare(model, tp=4, preset=[default, "fastest"], **options)
    print_comparison(comparison, Console(width=100))
    theirs, ours = (variant.result for variant in comparison.variants)
    print(f"compute {theirs.compute_ms:.2f} against {ours.compute_ms:.2f} ms", {r.op: r.backend for r in ours.ops})
    assert theirs.compute_ms >= gain * ours.compute_ms
    if ours.mode == "prefill" and ours.gpu == "h200":
        assert ours.compute_ms <= 95


def test_tune_writes_a_preset_that_is_no_slower(tmp_path):
    tuning = layersim.tune("qwen35-122b", tp=4, output=tmp_path / "fastest.yaml")
    print_tuning(tuning, Console(width=100))
    assert tuning.comparison.variants[1].speedup > 1
    result = layersim.simulate("qwen35-122b", tp=4, preset=tmp_path / "fastest.yaml")
    assert {row.op: row.backend for row in result.ops if row.op in tuning.backends} == tuning.backends


def test_the_fused_example_passes_and_beats_its_parts():
    backends = {"conv+gdn_inputs": "examples/fused_conv_gdn.py:conv_gdn_inputs"}
    assert layersim.verify("qwen35-122b", tp=4, backends=backends)
    assert layersim.compare("qwen35-122b", tp=4, backends=backends).variants[1].op_speedup > 1.5
