import pytest

import layersim
from layersim.step.target import local_gpu
from scripts import check_reference

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("run", check_reference.reference_rows(dtype="fp8-row"), ids=lambda run: run["run"])
def test_fp8_row_is_within_8_percent_of_vllm(run):
    if local_gpu(lambda status: None).key != run["gpu"]:
        pytest.skip("the reference run is of another card")
    result = check_reference.replay(run, estimate=False)
    print(f"run {run['run']}: {result.compute_ms:.2f} against {run['compute_ms']} ms", result.load, result.warnings)
    ops = ", ".join(f"{row.op} in {row.block} {row.ms:.2f}" for row in result.ops)
    assert result.compute_ms == pytest.approx(float(run["compute_ms"]), rel=0.08), ops


@pytest.mark.parametrize(("model", "dtype"), [("qwen35-35b", "fp8"), ("qwen35-9b", "fp8-row")])
def test_the_sglang_preset_runs_its_quantisers_as_ops(model, dtype):
    result = layersim.simulate(model, tp=4, dtype=dtype, preset="sglang")
    assert {row.backend for row in result.ops if row.op == "quantize"} == {"sgl_kernel"}


@pytest.mark.parametrize("dtype", ["bf16", "fp8-tensor"])
def test_a_robot_models_graph_is_attributed_and_faster_than_eager(dtype):
    result = layersim.simulate("groot-n1.6", dtype=dtype)
    print(f"{result.compute_ms:.2f} ms busy, {result.wall_ms:.1f} ms eager", result.control)
    assert sum(result.control.stages_ms.values()) == pytest.approx(result.compute_ms)
    assert 0.95 * result.compute_ms < result.control.graph_ms < 1.2 * result.compute_ms < result.wall_ms
    assert all(row.kernels for row in result.ops if row.op != "unattributed")
