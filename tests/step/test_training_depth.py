from dataclasses import replace

import pytest

from layersim.measure.step.job import Measurement, Timing
from layersim.planning.modes import plan_of
from layersim.planning.modes.train import HEAVY_LOSS
from layersim.spec.calls import Footprint
from layersim.spec.cards import CARDS, CPU
from layersim.spec.request.options import make_request
from layersim.spec.results.step import KernelRow, Load
from layersim.step.measured import result_of
from layersim.step.setup import make_setup

H200 = CARDS["h200"]


def deepest(plan, card):
    return plan.mode.plan_to_measure(plan, card)


@pytest.mark.parametrize(
    ("mode", "layers", "card", "clock_mhz", "warns"),
    [
        ("train", "period", H200, 1650, True),
        ("train", None, H200, 1650, False),
        ("train", "period", H200, 1975, False),
        ("train", "period", H200, None, False),
        ("train", "period", replace(H200, key="a100"), 1410, False),
        ("train", "all", H200, 1650, False),
        ("prefill", "period", H200, 1650, False),
    ],
)
def test_only_a_throttled_period_of_training_that_was_asked_for_warns(mode, layers, card, clock_mhz, warns):
    setup = make_setup(make_request("tiny", device="cpu", seqlens=16, mode=mode, layers=layers), CPU)
    kernels, values = (KernelRow("kernel", 1, 0.1),), setup.request.values
    calls = tuple(Timing(at, "torch", values, kernels, Footprint(), clock_mhz) for at in range(len(setup.plan.calls)))
    found = Measurement(calls, (), Load(clock_mhz, 700), 1.0)
    result = result_of(replace(setup, card=card), found, [])
    assert (HEAVY_LOSS in result.warnings) == warns


@pytest.mark.parametrize("model", ["qwen35-0.8b", "qwen35-2b"])
def test_a_small_model_is_trained_with_all_its_layers(model):
    plan = deepest(plan_of(make_request(model, mode="train", seqlens=8192)), H200)
    assert len(plan.layers) == plan.rank.config.layers


def test_a_large_model_is_trained_with_the_whole_periods_that_fit():
    plan = deepest(plan_of(make_request("qwen35-27b", mode="train", seqlens=8192)), H200)
    assert len(plan.layers) in range(8, 64, 4)
