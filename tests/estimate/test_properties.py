"""What must hold for any estimate from the shipped data. The cases are drawn with a fixed seed."""

import random

import pytest

import layersim
from layersim.estimate import store
from layersim.spec.models.catalog import load_model, model_names
from layersim.spec.models.config import ModelConfig

CASES = 40
CALIBRATED = {point.subject.split(",")[0] for point in store.read("h200", store.SHIPPED).points}
MODELS = [name for name in model_names() if name in CALIBRATED and isinstance(load_model(name), ModelConfig)]


def splits(model):
    specs = load_model(model).blocks.values()
    return [tp for tp in (1, 2, 4, 8) if not any(spec.why_not_split(model, tp, False) for spec in specs)]


def cases(seed):
    draw = random.Random(seed)
    for _ in range(CASES):
        model, mode = draw.choice(MODELS), draw.choice(["prefill", "prefill", "train"])
        fp8 = mode == "prefill" and model.startswith("qwen") and draw.random() < 0.3
        options = {"model": model, "mode": mode, "tp": draw.choice(splits(model)), "gpu": draw.choice(["h100", "h200"])}
        yield options | {"dtype": "fp8-row" if fp8 else "bf16"}, round(2 ** draw.uniform(7, 15.5)), draw


@pytest.mark.parametrize("seed", range(3))
def test_time_and_memory_never_fall_as_the_work_grows(seed):
    for options, tokens, draw in cases(seed):
        base = layersim.simulate(**options, seqlens=tokens)
        for seqlens in (round(tokens * draw.uniform(1.02, 1.3)), f"2x{tokens}"):
            more = layersim.simulate(**options, seqlens=seqlens)
            assert more.compute_ms >= base.compute_ms, (options, tokens, seqlens)
            assert more.total_ms >= base.total_ms, (options, tokens, seqlens)
            # Some libraries switch to fewer kernels for longer inputs, which leaves the host less to launch.
            assert more.step_ms >= base.step_ms * min(1, more.host_ms / base.host_ms) * (1 - 1e-9)
            assert more.host_ms > 0.85 * base.host_ms, (options, tokens, seqlens)
            assert more.memory_gib.peak >= base.memory_gib.peak, (options, tokens, seqlens)


@pytest.mark.parametrize("seed", range(3, 6))
def test_no_row_is_below_its_roofline_and_both_cards_need_the_same_memory(seed):
    for options, tokens, _ in cases(seed):
        h100, h200 = (layersim.simulate(**options | {"gpu": gpu}, seqlens=tokens) for gpu in ("h100", "h200"))
        below = [row for row in (*h100.ops, *h200.ops) if row.ms < (row.roofline_ms or 0) * (1 - 1e-9)]
        assert below == [], (options, tokens)
        assert h100.memory_gib.peak == pytest.approx(h200.memory_gib.peak, rel=0.02), (options, tokens)
