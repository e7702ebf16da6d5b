"""The load model against a made-up card, whose clock falls by a known amount."""

import math
from dataclasses import replace

import pytest

from layersim.estimate.load import FEWEST_POINTS, Demand, LoadModel, Sensitivities, dip_share
from tests.estimate.made_up import CARD, linear, point, sample

FULL_MHZ, LOADED_MHZ = 2000, 1600
LOADED = math.log(FULL_MHZ / LOADED_MHZ)
SHAPE = linear(8192)
BUSY = point(sample(SHAPE, 1.0, clock_mhz=LOADED_MHZ), wall_ms=1.0)


def waiting_for(host_ms):
    return [point(sample(SHAPE, 0.001, clock_mhz=FULL_MHZ), wall_ms=host_ms)] * FEWEST_POINTS


def throttle(points, host_ms, dips=0.0):
    """Of a step that keeps the GPU busy for 10 ms."""
    model = LoadModel(Sensitivities(CARD, points), points, dips)
    return model.throttle(Demand.of([("linear", SHAPE, 0.1, 100)]), host_ms)[0]


@pytest.mark.parametrize("calibrating_host_ms", [0.05, 0.4])
def test_the_engines_host_sets_the_load_whichever_host_calibrated(calibrating_host_ms):
    points = [*waiting_for(calibrating_host_ms), BUSY]
    graphed, hidden, marginal, slow = (throttle(points, host_ms) for host_ms in (0, 9, 10.5, 40))
    assert graphed == hidden == pytest.approx(LOADED)
    assert 0 == slow < marginal < LOADED


def test_the_dips_of_long_runs_add_to_the_throttle():
    long_run = replace(point(sample(SHAPE, 1.0, clock_mhz=1550), wall_ms=1.0), usual_clock_mhz=LOADED_MHZ)
    points = [*waiting_for(0.4), *[long_run] * FEWEST_POINTS]
    dips = dip_share(Sensitivities(CARD, points), points)
    assert throttle(points, 0, dips) == pytest.approx(math.log(FULL_MHZ / 1550), rel=0.01)
    assert dip_share(Sensitivities(CARD, points), points[:-1]) is None
