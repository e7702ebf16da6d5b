import ast
import inspect
import shutil
from dataclasses import replace

import pytest

from layersim.backends import LIBRARIES, backends_for, find_backend, fingerprint, triton
from layersim.measure.workers.worker import quiet
from layersim.ops import find_op
from layersim.planning.modes import Prefill
from layersim.spec.errors import LayersimError
from layersim.spec.request.options import make_request
from layersim.spec.results.verdict import Verdict
from layersim.step import checks


def test_ours_never_stand_in_for_another():
    assert LIBRARIES[-1] is triton.LIBRARY
    for backend in triton.LIBRARY.backends:
        ours = [each.library is triton.LIBRARY for each in backends_for(find_op(backend.op).name).values()]
        assert ours == sorted(ours)


def test_a_backend_that_is_checked_first_must_pass_and_has_no_source_digest(monkeypatch):
    request, ours = make_request("tiny"), replace(find_backend("swiglu", "triton"), check_first=True)
    plan = Prefill().plan(request.rank, request.layers, request.seqlens)
    verdicts = [Verdict("swiglu", "triton", "failed", reason="it is off"), Verdict("swiglu", "triton", "passed")]
    monkeypatch.setattr(checks.SHARED, "call", lambda *args, **options: verdicts.pop())

    def require(backend):
        return checks.require_correct(plan, [backend], None, 60, quiet)

    assert require(replace(ours, check_first=False)) == {}
    assert require(ours) == {}
    with pytest.raises(LayersimError, match="swiglu backend triton does not match the reference: it is off"):
        require(ours)


SOME_OPS = ("swiglu", "conv", "norm_fp8", "moe", "linear")


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("swiglu.py", "gate * tl.sigmoid(gate)", "gate", {"swiglu"}),
        ("conv.py", "WIDEST = 8", "WIDEST = 9", {"conv"}),
        ("norm.py", "HIDDEN: tl.constexpr", "HIDDEN: int", {"norm_fp8"}),
        ("launch.py", "= 2048", "= 4096", set(SOME_OPS)),
        ("launch.py", "With four warps", "With 4 warps", set()),
        ("conv.py", "# Programs run", "# They run", set()),
        ("expert_rows.py", "relaxed", "acq_rel", {"moe"}),
        ("decode/tiles.py", "OWN_TOKENS = 16", "OWN_TOKENS = 8", {"linear"}),
    ],
)
def test_a_fingerprint_covers_the_code_of_the_kernels_that_it_imports(monkeypatch, tmp_path, file, old, new, changed):
    def fingerprints():
        return {(op, fingerprint.fingerprint.__wrapped__(find_backend(op, "triton"))) for op in SOME_OPS}

    before, copy = fingerprints(), shutil.copytree(fingerprint.KERNELS, tmp_path / "kernels")
    source = (copy / file).read_text()
    assert old in source
    (copy / file).write_text(source.replace(old, new))
    monkeypatch.setattr(fingerprint, "KERNELS", copy)
    assert {op for op, _ in fingerprints() - before} == changed


def test_each_file_of_the_kernels_folders_is_in_some_fingerprint():
    found = {}
    for run in {backend.runner(training) for backend in triton.LIBRARY.backends for training in (False, True)}:
        fingerprint._add_kernels(ast.parse(inspect.getsource(run)), found)
    assert {file.name for file in fingerprint.KERNELS.glob("*/*.py") if file not in found} == {"__init__.py"}


def test_a_kernel_for_few_tokens_is_checked_at_the_steps_own_shapes():
    request = make_request("qwen35-9b", seqlens=64)
    plan = Prefill().plan(request.rank, request.layers, request.seqlens)
    shapes, reason = checks.trials(find_backend("linear", "triton"), plan.calls, plan.mode)
    assert (reason, {shape.tokens for shape in shapes}) == (None, {1, 64})
