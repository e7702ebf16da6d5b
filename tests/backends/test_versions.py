"""Two versions of one library."""

from dataclasses import replace

import pytest

import layersim
from layersim import LayersimError
from layersim.backends import find_backend
from layersim.estimate import store

MODEL = "qwen35-9b"


@pytest.fixture
def twice_as_fast(tmp_path, monkeypatch):
    """Stores runs of `fla@0.7.0`, whose gated delta rule takes half the time of the shipped version's."""
    monkeypatch.setenv("LAYERSIM_STORE", str(tmp_path))
    shipped, points = store.read("h200"), []
    for point in (point for point in shipped.points if point.mode == "prefill"):
        own = (s for s in point.samples if (s.series.op, s.series.backend) == ("gdn", "fla"))
        faster = [
            replace(s, series=replace(s.series, backend="fla@0.7.0", version="0.7.0"), ms=s.ms / 2, calls=0)
            for s in own
        ]
        points += [replace(point, measured_at="2099", samples=tuple(faster), rested_clock_mhz=None)] * bool(faster)
    return store.save(shipped.card, points)


def test_each_version_uses_its_own_measurements(twice_as_fast):
    assert "@" not in twice_as_fast.read_text()
    variants = layersim.compare(MODEL, gpu="h200", backends={"gdn": ["fla@0.6.2", "FLA@0.7.0"]}).variants
    assert not [variant.error for variant in variants if variant.error]
    old, new = (next(row for row in variant.result.ops if row.op == "gdn") for variant in variants)
    assert (old.backend, new.backend) == ("fla@0.6.2", "fla@0.7.0")
    assert old.ms / new.ms == pytest.approx(2, rel=0.05)
    with pytest.raises(LayersimError, match=r"version 0.7 has not been measured .* the store has 0.6.2 and 0.7.0"):
        layersim.simulate(MODEL, gpu="h200", backends={"gdn": "fla@0.7"})


def test_only_the_installed_version_can_be_measured():
    installed = find_backend("gdn", "torch").library.version.partition("+")[0]
    assert find_backend("gdn", f"torch@{installed}").why_not_installed() is None
    with pytest.raises(LayersimError, match=r"only the installed version can be measured; add --gpu"):
        layersim.simulate("tiny", device="cpu", backends={"gdn": "torch@1.0"})


@pytest.mark.parametrize("name", ["fla@", "@0.6.2", "fla@1@2"])
def test_a_malformed_version_is_refused(name):
    with pytest.raises(LayersimError, match=r"write them as fla@0\.6\.2"):
        find_backend("gdn", name)
