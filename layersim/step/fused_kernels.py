"""The built-in fused kernels that a step could use, and how much one of them saves."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from layersim.backends import Backend, fused_backends
from layersim.backends.selection import not_installed
from layersim.ops import OPS, find_op
from layersim.ops.fusion import JOIN
from layersim.spec.errors import LayersimError
from layersim.spec.results.comparison import BackendTime
from layersim.spec.results.step import OpRow, Result, least_sure
from layersim.step.rows import SIDE
from layersim.step.setup import Setup


def offered(setup: Setup) -> Iterator[Backend]:
    """The built-in fused kernels that could replace some of this step's calls, those with the most parts first."""
    plan = setup.plan
    called, apart = {call.op for call in plan.calls}, {op for _, op in plan.precision.apart}
    obstacle = plan.mode.obstacle(lambda backend: None if setup.estimator else not_installed(backend))
    for backend in sorted(fused_backends(), key=lambda backend: -backend.op.count(JOIN)):
        placed = backend.op in apart or (backend.op not in called and called.issuperset(backend.op.split(JOIN)))
        if placed and not (backend.why_not_card(setup.card) or obstacle(backend)):
            yield backend


def hides(kernel: Backend, ops: Iterable[str]) -> bool:
    """Whether any of these ops would lose its own row to the kernel."""
    return any(_parts(kernel.op) & _parts(op) for op in ops)


def _parts(op: str) -> set[str]:
    """The families of the ops that this one stands for. A name that is no op's, such as a collective's, has none."""
    with suppress(LayersimError):
        found = find_op(op)
        return {OPS[part].family for part in (found.joins or found.name).split(JOIN) if part in OPS}
    return set()


def own_time(kernel: Backend, step: Result) -> BackendTime:
    rows = [row for row in step.ops if (row.op, row.backend) == (OPS[kernel.op].family, kernel.name)]
    return BackendTime(kernel.name, sum(r.ms + r.overlapped_ms for r in rows), least_sure(r.source for r in rows))


def saved_ms(before: Result, after: Result) -> float:
    """Rows that do the same work in both steps are left out, as their noise would exceed most kernels' gain.

    A side stream's rows always count, because they hold only the time that the other rows do not hide.
    """

    def work(row: OpRow) -> tuple[object, ...]:
        return row.block, row.op, row.backend, row.phase, row.calls, row.moved_bytes

    same = set(map(work, before.ops)) & set(map(work, after.ops))
    before_ms, after_ms = (
        sum(row.ms for row in step.ops if not row.collective and (row.block.endswith(SIDE) or work(row) not in same))
        for step in (before, after)
    )
    return before_ms - after_ms
