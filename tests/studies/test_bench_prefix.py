"""The lengths of `bench` include the prefix, as those of `run` do."""

import pytest

import layersim
from layersim.planning.modes import plan_of
from layersim.spec.request.options import make_request
from layersim.studies.sweep.op_points import backend_and_shape

WORK = {"seqlens": 4608, "batch": 2, "prefix": 4096}
DIMS = {"heads": 32, "kv_heads": 8, "head_dim": 128}


def shapes(op, **options):
    rows = layersim.bench(op, backends="torch", gpu="h200", **options).rows
    return {backend_and_shape(row.settings)[1] for row in rows}


@pytest.mark.parametrize(
    ("op", "model", "options"),
    [
        ("attention", "llama31-8b", {"dims": DIMS}),
        ("attention", "gemma3-27b", {"model": "gemma3-27b"}),
        ("attention", "gemma3-27b", {"model": "gemma3-27b", "dry_run": True}),
        ("linear", "llama31-8b", {"model": "llama31-8b"}),
        ("state_load", "qwen35-9b", {"model": "qwen35-9b"}),
    ],
)
def test_the_points_are_the_calls_of_the_step(op, model, options):
    calls = plan_of(make_request(model, **WORK)).calls
    assert shapes(op, **WORK, **options) == {call.shape for call in calls if call.op == op}


@pytest.mark.parametrize("options", [{"dims": DIMS}, {"model": "llama31-8b"}, {"model": "llama31-8b", "dry_run": True}])
def test_a_prefix_must_leave_some_tokens(options):
    with pytest.raises(layersim.LayersimError, match="a length includes its prefix"):
        shapes("attention", seqlens=512, prefix=512, **options)
