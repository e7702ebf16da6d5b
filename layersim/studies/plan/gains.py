"""Layouts differ in their collectives, so a what-if for one of those applies only to some of them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from layersim.ops import COLLECTIVES
from layersim.spec.errors import LayersimError
from layersim.spec.request.options import Request
from layersim.spec.request.what_if import op_and_block
from layersim.spec.results.layouts import RankedLayout
from layersim.step.rows import row_op
from layersim.studies.evaluate import setup_of

_COLLECTIVE_ROWS = {op.family for op in COLLECTIVES.values()}


def with_own_gains(options: dict[str, Any], request: Request) -> dict[str, Any]:
    """Leaves out the what-ifs for collectives that this layout does not make."""
    ops = {key: op_and_block("".join(key.lower().split()))[0] for key in options.get("what_if", {})}
    if _COLLECTIVE_ROWS.isdisjoint(ops.values()):
        return options
    parts = setup_of(replace(request, what_if={}), None).parts
    absent = _COLLECTIVE_ROWS - {row_op(call) for part in parts for call in part.plan.collectives}
    gains = {key: gain for key, gain in options["what_if"].items() if ops[key] not in absent}
    return {name: value for name, value in (options | {"what_if": gains}).items() if value != {}}


def require_used(gains: Mapping[str, Any], layouts: Iterable[RankedLayout]) -> None:
    ran = [layout.options.get("what_if", {}) for layout in layouts if layout.tokens_per_s_per_gpu]
    for key in gains:
        if ran and not any(key in own for own in ran):
            raise LayersimError(f"--what-if {key} would do nothing, because no layout that can run has that collective")
