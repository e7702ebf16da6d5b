"""Other backends that run a call beside the chosen one."""

import pytest
import torch

from layersim.backends.selection import select
from layersim.measure.step.job import Job, Pace, StepSettings
from layersim.measure.step.runners import LabellingRunner
from layersim.measure.step.stepper import Stepper
from layersim.measure.step.timing import measure
from layersim.planning.modes import Prefill
from layersim.spec.cards import CPU
from layersim.spec.request.options import make_request
from layersim.spec.request.presets import load_preset
from layersim.spec.request.values import Values
from tests.kernels_under_test import SLOW_MS

KERNELS = "tests.kernels_under_test:"


def job(*extras):
    request = make_request("tiny", seqlens="40+9", chunk=32)
    plan = Prefill().plan(request.rank, request.layers, request.seqlens, request.chunk)
    choice = select(plan.calls, CPU, load_preset("torch"), {}).choice
    return Job(plan, Values(), CPU, choice, extras, pace=Pace(profile_s=0))


@pytest.fixture(autouse=True)
def as_in_a_worker():
    with torch.no_grad():
        yield


def test_alternatives_are_timed_apart_from_the_step_and_a_failing_one_is_only_reported():
    calls = job().plan.calls
    at = next(position for position, call in enumerate(calls) if call.op == "swiglu")
    right, slow, broken = (KERNELS + name for name in ("right_swiglu", "slow_swiglu", "fails_to_compile"))
    other = Values(routing="balanced")
    found = measure(job(StepSettings(Values(), {at: (right, broken)}), StepSettings(other, {at: (slow,)})))
    assert [(t.position, t.backend, t.values) for t in found.alternatives] == [(at, right, Values()), (at, slow, other)]
    assert 0 < found.alternatives[0].ms < SLOW_MS <= found.alternatives[1].ms
    assert [(t.position, t.backend) for t in found.calls] == [(position, "torch") for position in range(len(calls))]
    assert found.calls[at].ms < SLOW_MS
    (failure,) = found.failures
    assert broken in failure and "too many registers" in failure


def test_alternatives_that_write_to_their_inputs_change_no_result_of_the_step():
    plain = job()

    def results(alternatives):
        kept = []

        class Keeping(LabellingRunner):
            def run_op(self, block, op, args):
                result = super().run_op(block, op, args)
                parts = result if isinstance(result, tuple) else (result,)
                kept.extend(part.clone() for part in parts if part is not None)
                return result

        Stepper(plain).step(Keeping(plain, alternatives))
        return kept

    # The references of conv, state_store and kv_cache update caches, which the second chunk reads.
    alternatives = {
        position: (KERNELS + "overwrites_input" if call.op == "swiglu" else "torch",)
        for position, call in enumerate(plain.plan.calls)
    }
    torch.testing.assert_close(results(alternatives), results({}), rtol=0, atol=0)
