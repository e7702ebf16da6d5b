from dataclasses import replace

import pytest

from layersim.measure.job import Measurement, Timing
from layersim.spec.cards import CARDS, CPU
from layersim.spec.request import make_request
from layersim.spec.result import KernelRow, Load
from layersim.studies.measured import HEAVY_LOSS, result_of
from layersim.studies.setup import make_setup

H200 = CARDS["h200"]


@pytest.mark.parametrize(
    ("mode", "layers", "card", "clock_mhz", "warns"),
    [
        ("train", "period", H200, 1650, True),
        ("train", "period", H200, 1975, False),
        ("train", "period", H200, None, False),
        ("train", "period", replace(H200, key="a100"), 1410, False),
        ("train", "all", H200, 1650, False),
        ("prefill", "period", H200, 1650, False),
    ],
)
def test_only_a_throttled_period_of_training_warns(mode, layers, card, clock_mhz, warns):
    setup = make_setup(make_request("tiny", device="cpu", seqlens=16, mode=mode, layers=layers), CPU)
    kernels, values = (KernelRow("kernel", 1, 0.1),), setup.request.values
    calls = tuple(Timing(at, "torch", values, kernels, 0, clock_mhz) for at in range(len(setup.plan.calls)))
    found = Measurement(calls, (), (), (), Load(clock_mhz, 700), 1.0, None, None, (), (), ())
    result = result_of(replace(setup, card=card), found, [])
    assert (HEAVY_LOSS in result.warnings) == warns
