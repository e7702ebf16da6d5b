import pytest

from layersim.backends import find_backend
from layersim.measure.faults import WorkerFault
from layersim.measure.profiling import require_kernels
from layersim.measure.recording import Recorded
from layersim.measure.sustained import back_to_back, usual_replays, usual_steps
from layersim.trace.attribute import Event


def step(ms, gaps_ms=0.0):
    return Recorded({(0, None): (Event("gemm", ms / 2),), (1, None): (Event("scan", ms / 2),)}, (), ms + gaps_ms, {})


def times(steps):
    return [step.ms for step in steps]


def test_a_dip_in_the_clock_and_a_burst_above_it_are_left_out():
    assert times(usual_steps([step(ms) for ms in (10, 14, 15, 13, 10, 10, 9, 10, 10)])) == [10, 10, 10]


def test_steps_that_waited_for_the_host_are_left_out_even_when_they_are_most():
    steps = [step(9, gaps_ms=4)] * 6 + [step(10, gaps_ms=0.4)] * 3
    assert times(back_to_back(steps)) == [10, 10, 10]
    assert times(usual_steps(steps)) == [10]


def test_a_launch_bound_run_is_not_represented_by_its_few_unbroken_steps():
    steps = [step(9, gaps_ms=4)] * 7 + [step(12)] * 2
    assert back_to_back(steps) == []
    assert times(usual_steps(steps)) == [9, 9, 9]


@pytest.mark.parametrize(("given", "kept"), [([7], [7]), ([8, 7], [7, 8]), ([9, 7, 8], [8]), ([4, 1, 3, 2], [2, 3])])
def test_few_steps(given, kept):
    assert times(usual_steps([step(ms) for ms in given])) == kept


@pytest.mark.parametrize("dipped", range(7))
def test_replays_give_one_time_however_much_of_a_dip_they_catch(dipped):
    steps = [step(ms) for ms in (9, *[10] * (11 - dipped), *[13] * dipped)]
    assert times(usual_replays(steps)) == [10] * 4


def test_a_single_replay_is_kept():
    assert times(usual_replays([step(7)])) == [7]


def test_one_of_a_backends_own_kernels_proves_that_it_ran():
    gdn = find_backend("gdn", "flashinfer")
    require_kernels(gdn, iter(["exp_kernel", "kernel_cutlass_CPDeltaRulePrefillSm90"]))
    require_kernels(find_backend("gdn", "torch"), [])
    with pytest.raises(WorkerFault, match="it launched nothing"):
        require_kernels(gdn, [])


def test_a_library_that_hands_the_call_to_another_is_caught():
    with pytest.raises(WorkerFault, match=r"gdn backend fla did not run its own kernel .*launched tilelang_fused"):
        require_kernels(find_backend("gdn", "fla"), ["tilelang_fused_chunk_gdr_fwd_kernel"])
