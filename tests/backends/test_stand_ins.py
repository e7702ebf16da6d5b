"""A row says so when a preset's backend takes the place of the engine's real kernel."""

import pytest
import yaml

import layersim
from layersim.spec.request.options import make_request
from layersim.spec.request.presets import load_preset
from layersim.step.fastest import with_fastest
from layersim.step.setup import make_setup

NOTE = "moe backend vllm stands in for a faster kernel, so its row is marked extrapolated"


@pytest.fixture
def preset(tmp_path):
    def write(base="vllm", **entry):
        backends = {op: list(names) for op, names in load_preset(base).backends.items()}
        entry = {"op": "moe", "backend": "vllm", "real": "a faster kernel"} | entry
        (tmp_path / "p.yaml").write_text(yaml.safe_dump({"backends": backends, "stand_ins": [entry]}))
        return tmp_path / "p.yaml"

    return write


def test_an_estimate_marks_the_row_unless_the_user_named_the_backend(preset):
    options = {"tp": 4, "gpu": "h200", "preset": preset()}
    chosen, named = (layersim.simulate("qwen35-122b", backends=each, **options) for each in ({}, {"moe": "vllm"}))
    changed = [(row.op, row.source) for row, same in zip(chosen.ops, named.ops, strict=True) if row != same]
    assert changed == [("moe", "extrapolated")]
    assert set(chosen.notes) - set(named.notes) == {NOTE}
    assert (chosen.compute_ms, chosen.warnings) == (named.compute_ms, named.warnings)


def test_a_measurement_marks_the_row(preset):
    result = layersim.simulate("tiny", seqlens=16, device="cpu", preset=preset("torch", backend="torch"))
    assert {(row.op, row.source) for row in result.ops if row.source != "measured"} == {("moe", "extrapolated")}
    assert NOTE.replace("vllm", "torch") in result.notes


@pytest.mark.parametrize(
    ("entry", "dtype", "ep", "applies"),
    [
        ({"dtype": "fp8", "ep": True}, "fp8", True, True),
        ({"dtype": "fp8", "ep": True}, "fp8", False, False),
        ({"dtype": "fp8", "ep": True}, "bf16", True, False),
        ({"dtype": "fp8"}, "fp8", False, True),
        ({"backend": "triton"}, "bf16", False, False),
    ],
)
def test_an_entry_holds_for_its_backend_dtype_and_layout(preset, entry, dtype, ep, applies):
    setup = make_setup(make_request("qwen35-122b", tp=4, ep=ep, dtype=dtype, gpu="h200", preset=preset(**entry)), None)
    assert {call.op for call in setup.stand_ins} == ({"moe_fp8"} if applies else set())
    assert not with_fastest(setup, {}, []).stand_ins


@pytest.mark.parametrize("entry", [{"op": "mow"}, {"backend": "vlm"}, {"dtype": "fp9"}, {"real": ""}])
def test_a_misspelt_entry_is_refused_even_for_a_model_without_the_op(preset, entry):
    with pytest.raises(layersim.LayersimError, match="stand_ins"):
        layersim.simulate("qwen35-9b", gpu="h200", preset=preset(**entry))
