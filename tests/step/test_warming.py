import pytest

from layersim.backends import find_backend
from layersim.measure.step.job import Job
from layersim.spec.request.options import make_request
from layersim.step.setup import make_setup
from layersim.step.warming import compile_task, warm_task


@pytest.mark.parametrize(
    ("model", "options"),
    [("pi0", {"dtype": "fp8-tensor", "steps": 1}), ("qwen35-2b", {"dtype": "fp8"}), ("qwen35-35b", {"mode": "train"})],
)
def test_a_smaller_job_has_a_backend_for_each_call_that_its_layers_make(model, options):
    setup = make_setup(make_request(model, gpu="h200", **options), None)
    job = Job(setup.plan, setup.request.values, setup.card, setup.choice)
    block = setup.plan.layers[0][0]
    for task in (warm_task(job, None), compile_task(job, block, find_backend("linear", "torch"), None)):
        (smaller,) = task.args
        assert smaller.plan.calls == smaller.plan.changed().calls
        assert {(call.block, call.op) for call in smaller.plan.calls} <= set(smaller.choice)
