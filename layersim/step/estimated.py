"""Looks a setup's calls up in the store and scales them to the whole model."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from layersim.backends import find_backend, plugins
from layersim.ops import OPS
from layersim.spec.cards import REFERENCE_CARD
from layersim.spec.errors import LayersimError, listing
from layersim.spec.request.parallelism import GATHERED
from layersim.spec.request.values import Values
from layersim.spec.results.step import Load, Result
from layersim.step import rows
from layersim.step.setup import Setup

RANGE_ERRORS = 2.0
REPEAT_ERROR = 0.01
"""All of a step's kernels vary together between runs and cards, which the leave-one-out errors do not show."""
NOTABLE_SHARE = 0.02
_OF_COMPUTE = " of the compute time is "


def estimated(setup: Setup) -> Result:
    assert setup.estimator
    plan, step, layout = setup.plan, setup.estimate(), setup.plan.rank.parallelism
    pairs = list(zip(plan.calls, step.calls, strict=True))
    # With DeepEP, the busiest rank's load is in the shapes of its calls.
    uneven = (layout.ep or layout.all2all == GATHERED) and setup.request.values.routing == "skewed"
    if uneven and any("moe" in OPS[call.op].families and each.extrapolated for call, each in pairs):
        option, also = ("--ep", "") if layout.ep else ("--expert-ranks", " or --all2all deepep")
        raise LayersimError(
            f"with {option} and --routing skewed the busiest rank sets the time, and no stored measurement shows "
            f"how busy it is; measure this on a GPU, or use --routing random{also}"
        )
    costs = [rows.CallCost(call.ms, call.source, call.kernels, call.error_ms, call.footprint) for call in step.calls]
    ops = setup.op_rows(costs)
    compute_ms = sum(row.ms for row in ops)
    error_ms = math.hypot(*(row.error_ms or 0 for row in ops), step.load_error_ms, REPEAT_ERROR * compute_ms)
    factor = math.exp(RANGE_ERRORS * error_ms / compute_ms)

    on_main = ((call, each) for call, each in pairs if call.lane != "side")
    parts = ((OPS[call.op].family, each.source, each.ms * plan.repeats(call)) for call, each in on_main)
    warnings = [*origin_warnings(parts), *_assumptions(setup)]
    versions = sorted({(call.series.library, call.series.version) for call in step.calls if call.series.library})
    launches, gap_ms = sum(kernel.calls for row in ops for kernel in row.kernels), setup.estimator.graph_gap_ms
    notes = ((find_backend(c.op, setup.choice[c.block, c.op]).stored_note, c.shape, each.series) for c, each in pairs)
    result = setup.result(
        ops,
        costs,
        activation_bytes=max(live + c.footprint.scratch_bytes for live, c in zip(plan.live_bytes, costs, strict=True)),
        versions={library: " and ".join(v for of, v in versions if of == library) for library, _ in versions},
        load=Load(step.clock_mhz),
        warnings=warnings,
        notes=[note(shape, setup.card, series.version) for note, shape, series in notes if note],
        graph_ms=compute_ms + launches * gap_ms if gap_ms is not None else None,
    )
    return replace(result, compute_range_ms=(compute_ms / factor, compute_ms * factor))


def origin_warnings(parts: Iterable[tuple[str, str, float]]) -> Iterator[str]:
    """Says how much of the compute time is not interpolated. Each part is an op, a source and a time."""
    ordered = sorted(parts, key=lambda part: -part[2])
    for source, origin in (("extrapolated", "other shapes"), ("projected", f"the {REFERENCE_CARD.upper()}'s times")):
        own = [(op, ms) for op, of, ms in ordered if of == source]
        if (share := sum(ms for _, ms in own) / sum(ms for *_, ms in ordered)) > NOTABLE_SHARE:
            yield f"{share:.0%}{_OF_COMPUTE}{source} from {origin}: {listing(dict(own), 'and')}"


def is_origin_warning(text: str) -> bool:
    return _OF_COMPUTE in text


def _assumptions(setup: Setup) -> list[str]:
    found = []
    for op, name in dict.fromkeys((op, name) for (_, op), name in setup.choice.items()):
        backend, setting = find_backend(op, name), OPS[op].setting(setup.request.values)
        if plugins.is_plugin(backend):
            stale = f"{op} backend {name} is estimated as it was last measured; edits since then do not show"
            found += [] if plugins.current_digest(backend) else [stale]
        elif not backend.sensitive and setting != OPS[op].setting(Values()):
            found.append(
                f"{op} backend {name} does the same work for all values, so {setting!r} is assumed not to matter"
            )
    return found
