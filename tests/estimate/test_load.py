"""The load model against a made-up card, calibrated from hosts of known speed."""

import math
from dataclasses import replace

import pytest

from layersim.estimate.load import FEWEST_POINTS, Demand, LoadModel, Sensitivities
from tests.estimate.made_up import CARD, linear, point, sample

FULL_MHZ, LOADED_MHZ = 2000, 1600
SHAPE = linear(8192)


def launch_bound(host_ms, by_turns):
    return [
        replace(point(sample(SHAPE, 0.001, clock_mhz=FULL_MHZ), wall_ms=host_ms), by_turns=by_turns)
    ] * FEWEST_POINTS


def throttle(points):
    """Of a step whose calls take 0.1 ms each."""
    points = [*points, point(sample(SHAPE, 1.0, clock_mhz=LOADED_MHZ), wall_ms=1.0)]
    return LoadModel(Sensitivities(CARD, points), points).throttle(Demand.of([("linear", SHAPE, 0.1, 100)]))


@pytest.mark.parametrize("slow_by_turns", [False, True])
@pytest.mark.parametrize("fast_by_turns", [False, True])
def test_a_slow_and_a_fast_host_both_count(slow_by_turns, fast_by_turns):
    slow, fast = launch_bound(0.4, slow_by_turns), launch_bound(0.05, fast_by_turns)
    (waiting, _), (kept_busy, fast_error), (both, error) = map(throttle, (slow, fast, slow + fast))
    assert (waiting, kept_busy) == (0, pytest.approx(math.log(FULL_MHZ / LOADED_MHZ)))
    assert both == pytest.approx(kept_busy / 2, rel=0.25)
    assert error > fast_error
