import time

import pytest
import torch

import layersim
from layersim.measure.workers.gpu_sharing import TRUSTED_S
from tests.hf_configs import imported

pytestmark = pytest.mark.gpu


def test_every_backend_matches_its_reference():
    verdicts = layersim.verify()
    print(len(verdicts), "backends; largest error", max(verdict.error or 0 for verdict in verdicts))
    assert [verdict for verdict in verdicts if verdict.status != "passed"] == []


def test_experts_spread_over_ranks_match_their_reference():
    assert {verdict.status for verdict in layersim.verify("qwen35-35b", tp=4, ep=True, ops=["moe"])} == {"passed"}


def test_rotary_without_norm_or_gate_matches_its_reference():
    llama = imported("Llama-3.1-8B")
    others = [(v.backend, v.status) for v in layersim.verify(llama, ops=["rotary"]) if v.status != "passed"]
    assert others == [("vllm", "skipped")]


def test_a_wrong_backend_fails():
    (verdict,) = layersim.verify(backends={"gdn": "tests.kernels_under_test:ignores_initial_state"})
    assert verdict.status == "failed"
    assert "is off by" in verdict.reason


@pytest.mark.parametrize(
    ("kernel", "cause"), [("exhausts_memory", "out of memory"), ("accesses_illegally", "illegal memory access")]
)
def test_a_fault_names_the_backend_and_the_shape_and_the_next_run_works(kernel, cause):
    options = {"seqlens": 100, "preset": "torch"}
    with pytest.raises(layersim.LayersimError, match=f"{cause} while .*{kernel} at tokens=100 width=64"):
        layersim.simulate("tiny", backends={"swiglu": f"tests.kernels_under_test:{kernel}"}, **options)
    assert layersim.simulate("tiny", **options).compute_ms > 0


def test_a_run_beside_another_process_warns():
    def warns():
        result = layersim.simulate("tiny", seqlens=100, preset="torch")
        return any("something else is running" in warning for warning in result.warnings)

    assert not warns()
    torch.cuda._sleep(12 * 10**9)  # cycles, which take 6 s or more
    time.sleep(TRUSTED_S)
    beside = warns()
    torch.cuda.synchronize()
    assert beside and not warns()
