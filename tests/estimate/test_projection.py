"""Cards that are projected from the H200."""

from dataclasses import replace
from pathlib import Path
from statistics import median

import pytest

import layersim
from layersim import LayersimError
from layersim.estimate import links, store
from layersim.spec.cards import Card, card_key
from layersim.spec.datasheets import PROJECTED, load_card
from layersim.spec.request.options import make_request
from layersim.step.cards import require_comparable
from layersim.step.setup import make_setup
from scripts import check_projection

EXAMPLES = Path(__file__).parents[2] / "examples" / "cards"
MODEL = "qwen35-9b"
LIKE_H200 = {"bf16_tflops": 989, "fp8_tflops": 1978, "memory_gb_s": 4800, "memory_gib": 140, "l2_mib": 50}


@pytest.fixture
def card_file(tmp_path):
    def write(**figures):
        lines = (f"{key}: {value}\n" for key, value in (LIKE_H200 | figures).items() if value is not None)
        (tmp_path / "Card.yaml").write_text("".join(lines))
        return str(tmp_path / "Card.yaml")

    return write


@pytest.mark.parametrize("with_ratios", [True, False])
def test_the_h100_is_projected_within_a_tenth(with_ratios):
    cases = [case for case in check_projection.CASES[::3] if case[0] in (MODEL, "qwen35-35b")]
    found = list(check_projection.outcomes(cases, check_projection.H100, with_ratios))
    assert len(found) >= 6
    assert median(abs(each.error) for each in found) < 0.1
    assert all(each.in_range for each in found)


def test_the_h200s_own_figures_give_the_h200s_times(card_file):
    found, h200 = (layersim.simulate(MODEL, gpu=gpu, tp=2) for gpu in (card_file(link_gb_s=450), "h200"))
    assert found.total_ms == pytest.approx(h200.total_ms)
    assert found.compute_range_ms[1] > h200.compute_range_ms[1]
    assert "interpolated" not in {row.source for row in found.ops}


def test_prefill_follows_the_tensor_cores_and_decode_the_memory(card_file):
    def slowdown(gpu, **options):
        return (
            layersim.simulate(MODEL, gpu=gpu, **options).total_ms
            / layersim.simulate(MODEL, gpu="h200", **options).total_ms
        )

    assert 1.7 < slowdown(card_file(bf16_tflops=494.5, fp8_tflops=None)) < 2
    assert 1.5 < slowdown(card_file(memory_gb_s=2400), mode="decode") < 2


@pytest.mark.parametrize("gpu", [*PROJECTED, *map(str, EXAMPLES.glob("*.yaml"))])
def test_no_row_beats_the_cards_roofline(gpu):
    result = layersim.simulate(MODEL, gpu=gpu, mode="decode")
    assert all(row.ms >= row.roofline_ms * 0.999 for row in result.ops)
    assert {row.source for row in result.ops} <= {"projected", "extrapolated"}
    assert "is projected from the H200" in result.warnings[0]
    assert result.load.clock_mhz is None


def test_collectives_follow_the_link(card_file):
    def slowdown(gpu, size_bytes):
        ms, source = links.collective_ms(gpu, "all_reduce", 2, size_bytes)
        assert source == "projected"
        return ms / links.collective_ms("h200", "all_reduce", 2, size_bytes)[0]

    pcie = load_card(card_file(link_gb_s=32)).key
    assert slowdown(pcie, 256) == pytest.approx(1)
    assert slowdown(pcie, 2**29) == pytest.approx(450 / 32, rel=0.02)
    assert slowdown("l40s", 2**29) == pytest.approx(450 / 32, rel=0.15)
    assert slowdown("b200", 2**29) == pytest.approx(450 / 900, rel=0.2)
    assert slowdown(load_card(card_file(link_gb_s=64)).key, 2**29) == pytest.approx(450 / 64, rel=0.02)


def test_training_counts_the_traffic_between_replicas():
    result = layersim.simulate(MODEL, gpu="l40s", mode="train", dp=2)
    assert any(row.block == "replicas" and row.ms and row.source != "interpolated" for row in result.ops)
    assert any("has no NVLink" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "fp8"}, "has no FP8, so it cannot run --dtype fp8"),
        ({"kv_dtype": "fp8"}, "cannot run --kv-dtype fp8"),
        ({"backends": {"gdn": "fla"}}, "cannot compare backends"),
        ({"preset": "fastest"}, "cannot compare backends"),
    ],
)
def test_what_cannot_be_projected_is_refused(options, message):
    with pytest.raises(LayersimError, match=message):
        layersim.simulate(MODEL, gpu="a100", **options)


def test_backends_are_never_ranked():
    with pytest.raises(LayersimError, match="cannot compare backends"):
        layersim.tune(MODEL, gpu="b200")
    setups = [make_setup(make_request(MODEL, gpu="b200", preset=name), None) for name in ("vllm", "sglang")]
    with pytest.raises(LayersimError, match="difference between presets"):
        require_comparable((setup.estimator, setup.preset) for setup in setups)


@pytest.mark.parametrize(
    ("figures", "message"),
    [
        ({"memory_gb_s": None}, "memory_gb_s"),
        ({"memory_gb_s": 4.8}, "memory_gb_s"),
        ({"fp8_tflops": 3958}, "without sparsity"),
        ({"bf16_flops": 1}, "did you mean bf16_tflops"),
        ({}, "give link_gb_s"),
    ],
)
def test_a_file_with_wrong_or_missing_figures_is_refused(card_file, figures, message):
    with pytest.raises(LayersimError, match=message):
        layersim.simulate(MODEL, gpu=card_file(**figures), tp=2)


def test_measurements_of_the_real_card_replace_the_projection(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERSIM_STORE", str(tmp_path))
    h200, name = store.read("h200"), "NVIDIA A100-SXM4-80GB"
    points = [point for point in h200.points if point.subject.startswith(f"{MODEL},") and point.mode == "prefill"][:20]
    store.save(Card(**vars(replace(h200.card, key=card_key(name), name=name))), points)
    assert "projected" not in {row.source for row in layersim.simulate(MODEL, gpu="a100").ops}
    assert "projected" in {row.source for row in layersim.simulate(MODEL, gpu="a100", mode="decode").ops}
