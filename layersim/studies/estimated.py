"""Looks a setup's calls up in the store and scales them to the whole model."""

import math
from dataclasses import replace

from layersim.backends import find_backend, plugins
from layersim.estimate.estimator import Estimator, StepEstimate
from layersim.ops import OPS
from layersim.spec.errors import LayersimError, listing
from layersim.spec.result import Load, Result
from layersim.spec.values import Values
from layersim.studies import rows
from layersim.studies.setup import Setup

RANGE_ERRORS = 2.0
REPEAT_ERROR = 0.01
"""What no leave-one-out error shows: all of a step's kernels vary together from one run or card to the next."""
NOTABLE_SHARE = 0.02


def estimated(setup: Setup, estimator: Estimator) -> Result:
    plan = setup.plan
    step = estimator.step(plan.calls, plan.scales, setup.choice, setup.request.values, plan.repeats)
    _require_even_ranks(setup, step)
    costs = [
        rows.CallCost(call.ms, "extrapolated" if call.extrapolated else "interpolated", call.kernels, call.error_ms)
        for call in step.calls
    ]
    ops = rows.op_rows(plan, setup.choice, setup.card, costs)
    compute_ms = sum(row.ms for row in ops)
    error_ms = math.hypot(*(row.error_ms or 0 for row in ops), step.load_error_ms, REPEAT_ERROR * compute_ms)
    factor = math.exp(RANGE_ERRORS * error_ms / compute_ms)

    outside = [
        (call, cost.ms * plan.repeats(call))
        for call, cost in zip(plan.calls, step.calls, strict=True)
        if cost.extrapolated
    ]
    share, warnings = sum(ms for _, ms in outside) / compute_ms, []
    if share > NOTABLE_SHARE:
        names = listing(
            dict.fromkeys(OPS[call.op].family for call, _ in sorted(outside, key=lambda item: -item[1])), "and"
        )
        warnings.append(f"{share:.0%} of the compute time is extrapolated from other shapes: {names}")
    warnings += _assumptions(setup)
    versions: dict[str, dict[str, None]] = {}
    for series in {call.series for call in step.calls if call.series.library}:
        versions.setdefault(series.library, {})[series.version] = None
    launches, gap_ms = sum(kernel.calls for row in ops for kernel in row.kernels), estimator.graph_gap_ms
    result = setup.result(
        ops,
        launches=launches,
        activation_bytes=max(live + call.scratch_bytes for live, call in zip(plan.live_bytes, step.calls, strict=True)),
        versions={library: " and ".join(sorted(versions[library])) for library in sorted(versions)},
        load=Load(step.clock_mhz),
        warnings=warnings,
        graph_ms=compute_ms + launches * gap_ms if plan.graphed and gap_ms is not None else None,
        footprints={call: each.footprint for call, each in zip(plan.calls, step.calls, strict=True) if each.footprint},
    )
    return replace(result, compute_range_ms=(compute_ms / factor, compute_ms * factor))


def _require_even_ranks(setup: Setup, step: StepEstimate) -> None:
    rank, calls = setup.plan.rank, zip(setup.plan.calls, step.calls, strict=True)
    uneven = rank.ep and rank.tp > 1 and setup.request.values.routing == "skewed"
    if uneven and any(OPS[call.op].family == "moe" and found.extrapolated for call, found in calls):
        raise LayersimError(
            "with --ep and --routing skewed the busiest rank sets the time, and no stored measurement shows how "
            "busy it is; measure this on a GPU, or use --routing random"
        )


def _assumptions(setup: Setup) -> list[str]:
    found = []
    for op, name in dict.fromkeys((op, name) for (_, op), name in setup.choice.items()):
        backend, setting = find_backend(op, name), OPS[op].setting(setup.request.values)
        if plugins.is_plugin(backend):
            found.append(f"{op} backend {name} is estimated as it was last measured; edits since then do not show")
        elif not backend.sensitive and setting != OPS[op].setting(Values()):
            found.append(
                f"{op} backend {name} does the same work for all values, so {setting!r} is assumed not to matter"
            )
    return found
