import pytest

import layersim

pytestmark = pytest.mark.gpu
NORM = {"hidden": 4096, "residual": 1, "zero_centered": 0}


def test_a_kernel_takes_as_long_in_a_graph_as_launched_eagerly():
    eager, replayed = (
        layersim.bench("norm", dims=NORM, backends="flashinfer", graphs=graphs).rows[0] for graphs in (False, True)
    )
    assert (eager.reason, replayed.reason) == (None, None)
    assert replayed.ms == pytest.approx(eager.ms, rel=0.1)
    assert replayed.copy_ms == pytest.approx(eager.copy_ms, rel=0.15)
    assert 1 < replayed.over_roofline < 2 and 0.6 < replayed.share_of_copy < 1.2


def test_a_kernel_of_microseconds_is_told_apart_from_its_wrapper():
    (row,) = layersim.bench("norm", dims=NORM, backends="flashinfer", seqlens=64, graphs=True).rows
    assert row.reason is None
    assert 0.001 < row.ms < 0.006 and row.ms < row.wall_ms


def test_a_backward_pass_is_replayed_and_a_kernel_without_one_has_a_reason():
    backends = ["torch", "flashinfer"]
    eager, inference = layersim.bench("norm", dims=NORM, backends=backends, passes="backward").rows
    (replayed,) = layersim.bench("norm", dims=NORM, backends="torch", passes="backward", graphs=True).rows
    assert replayed.reason is None and replayed.ms == pytest.approx(eager.ms, rel=0.1)
    assert inference.ms is None and inference.reason
