"""A training step's rows, with each op's phases side by side."""

from collections.abc import Iterable
from dataclasses import replace

from layersim.spec.results.step import OpRow, least_sure


def by_op(rows: Iterable[OpRow]) -> list[tuple[OpRow, dict[str, float]]]:
    """One row for each op, block and backend, with the time of each of its phases."""
    groups: dict[tuple[str, str, str], list[OpRow]] = {}
    for row in rows:
        groups.setdefault((row.op, row.block, row.backend), []).append(row)
    return [(_merged(group), {row.phase: row.ms for row in group}) for group in groups.values()]


def _merged(rows: list[OpRow]) -> OpRow:
    return replace(
        rows[0],
        source=least_sure(row.source for row in rows),
        ms=sum(row.ms for row in rows),
        roofline_ms=sum(row.roofline_ms or 0 for row in rows) or None,
        kernels=tuple(kernel for row in rows for kernel in row.kernels),
    )
