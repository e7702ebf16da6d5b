import pytest

import layersim

STEP = {"mode": "train", "gpu": "h200"}


def test_faster_passes_hide_less_of_the_replicas_traffic():
    options = {**STEP, "dp": 4, "fsdp": True, "what_if": {"moe": "3x"}}
    result = layersim.simulate("qwen35-35b", **options)
    assert result.total_ms > result.training.dp_traffic_ms > result.compute_ms
    assumed = layersim.compare("qwen35-35b", backends={"gdn": ["fla", "flash_qla"]}, **options).variants[-1]
    assert assumed.result.total_ms == pytest.approx(result.total_ms)


@pytest.mark.parametrize("backend", ["fla", "liger"])
def test_a_fused_loss_has_the_roofline_of_the_plain_one(backend):
    def loss_ms(name):
        result = layersim.simulate("qwen35-9b", **STEP, backends={"loss": name}, what_if={"loss": "roofline"})
        return sum(row.ms for row in result.ops if row.op == "loss")

    assert loss_ms(backend) == pytest.approx(loss_ms("torch"), rel=0.03)


def test_only_a_gain_past_the_roofline_is_warned_about():
    def warned(gain):
        result = layersim.simulate("qwen35-9b", **STEP, what_if={"loss": gain})
        return any("below its roofline" in warning for warning in result.warnings)

    assert not warned("1.1x") and warned("3x")


def test_a_robot_models_stages_and_control_rate_follow_the_gain():
    before, after = (layersim.simulate("pi0", gpu="h200", what_if=gains) for gains in ({}, {"linear": "2x"}))
    saved_ms = sum(row.ms for row in before.ops if row.op == "linear") / 2
    assert sum(after.control.stages_ms.values()) == pytest.approx(before.compute_ms - saved_ms)
    assert after.control.graph_ms == pytest.approx(before.control.graph_ms - saved_ms)
    assert after.control.hz == pytest.approx(1e3 / after.control.graph_ms)
