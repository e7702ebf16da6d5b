"""Applies `--what-if`: the speedup that a kernel which is not yet written is assumed to give."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

from layersim.estimate import links
from layersim.ops import OPS
from layersim.ops.decode.base import DecodeOp
from layersim.planning.plan import Plan
from layersim.spec.calls import Call
from layersim.spec.cards import Card
from layersim.spec.errors import LayersimError, inside, listing
from layersim.spec.io.timings import Timings
from layersim.spec.request.training import PIPELINE
from layersim.spec.request.what_if import CallTime, Gain, Gains, describe_gain, is_inside, op_and_block
from layersim.spec.results.modes import Control
from layersim.spec.results.step import OpRow, Result, WhatIf
from layersim.step import pipeline, replicas, timings
from layersim.step.named_calls import calls_in, require_calls
from layersim.step.rows import SIDE, row_op, with_overlap

ROUNDING = 1e-9


@dataclass(frozen=True)
class Replaced:
    """A step in which fusions or a file's times have taken the place of some calls."""

    result: Result
    plan: Plan
    rows: tuple[OpRow, ...] = ()
    """The new rows, which `result` does not hold."""
    assumptions: dict[str, str] = field(default_factory=dict)
    slower: bool = False


def replaces_calls(key: str, gain: Gain) -> bool:
    """Fusions and timings replace single calls, and any other gain changes whole rows."""
    return "+" in key or isinstance(gain, Timings)


def check_gains(gains: Gains, plans: Sequence[Plan], card: Card, real_ranks: bool = False) -> None:
    timed = real_ranks or links.has_links(card.key, plans[0].rank.parallelism.linked(plans[0].mode.name).gpus)
    collectives = [call for plan in plans for call in plan.collectives if timed]
    for key, gain in gains.items():
        op, block = op_and_block(key)
        if real_ranks and replaces_calls(key, gain):
            subject = key if isinstance(gain, Timings) else f"--what-if {key}"
            raise LayersimError(f"{subject} needs only one rank's calls; run it without torchrun")
        if isinstance(gain, CallTime) and plans[0].rank.parallelism.pp > 1:
            raise LayersimError(
                f"--what-if {key}: a time for each call is not modelled with --pp; give a speedup such as 2x"
            )
        if isinstance(gain, Timings):
            _check_timings(gain, plans, card)
            continue
        with inside("--what-if"):
            blocks = [call.block for call in collectives if row_op(call) == op] or _blocks(op, plans, collectives)
        if not any(is_inside(each, block) for each in blocks):
            named = listing(f"{op}.{each}" for each in dict.fromkeys(blocks))
            raise LayersimError(f"--what-if {key}: this step has no {op} in a block {block!r}; use {named}")
        if gain is None and (card.is_cpu or any(row_op(call) in op.split("+") for call in collectives)):
            subject = "a CPU" if card.is_cpu else op
            raise LayersimError(f"--what-if {key}=roofline: {subject} has no roofline; give a speedup such as 2x")


def _check_timings(file: Timings, plans: Sequence[Plan], card: Card) -> None:
    """The shapes of a stream are only known as it runs."""
    timings.check_ops(file)
    with inside(file.path):
        require_calls(plans, file.ops, exact=True)
    for name in file.ops if len(plans) == 1 else ():
        timings.look_up(file, name, (call for call, _ in calls_in(plans[0], name, exact=True)), plans[0], card)


def _blocks(op: str, plans: Sequence[Plan], collectives: Sequence[Call]) -> list[str]:
    if "+" in op:
        require_calls(plans, [op])
        return [row_block(call) for plan in plans for call, _ in calls_in(plan, op)]
    if blocks := [row_block(call) for plan in plans for call in plan.calls if op in _names(call)]:
        return blocks
    ops = [name for plan in plans for call in plan.calls for name in _names(call)] + [*map(row_op, collectives)]
    hint = "".join(f" (did you mean {close}?)" for close in get_close_matches(op, ops, n=1) if op not in OPS)
    raise LayersimError(f"this step has no op {op!r}{hint}; use {listing(dict.fromkeys(ops))}")


def row_block(call: Call) -> str:
    return call.block + SIDE * (call.lane == "side")


def _names(call: Call) -> tuple[str, ...]:
    """The names that `--what-if` takes for a call. A decode op may be named apart from its prefill's."""
    op = OPS[call.op]
    return (op.family, op.name) if isinstance(op, DecodeOp) else (op.family,)


def key_for(gains: Gains, plan: Plan, op: str, block: str) -> str | None:
    """The gain that changes a row. A block's wins over the whole op's, and that of `gdn_decode` over that of `gdn`."""
    names = {op, *(name for call in plan.calls if OPS[call.op].family == op for name in _names(call))}
    keys = ((key, *op_and_block(key)) for key, gain in gains.items() if not replaces_calls(key, gain))
    fitting = [(len(named), name != op, key) for key, name, named in keys if name in names and is_inside(block, named)]
    return max(fitting)[-1] if fitting else None


def apply(
    result: Result,
    gains: Gains,
    plan: Plan,
    card: Card,
    inter_node_bytes_per_s: float | None,
    replaced: Replaced | None = None,
) -> Result:
    """Other kernels keep their times, although a faster kernel would draw more power and slow them a little."""
    if not gains:
        return result
    assert replaced or not any(replaces_calls(*each) for each in gains.items())
    start = replaced or Replaced(result, plan)
    changed: dict[str, list[tuple[OpRow, OpRow]]] = {}

    def assumed(row: OpRow) -> OpRow:
        if (key := key_for(gains, plan, row.op, row.block)) is None:
            return row
        changed.setdefault(key, []).append((row, new := _assumed(row, gains[key])))
        return new

    ops = with_overlap([*map(assumed, start.result.ops), *start.rows], start.plan, card)
    others = [row for row in ops if not (row.collective and (row.block == replicas.BLOCK or row.phase == PIPELINE))]
    if plan.rank.parallelism.pp > 1:
        ops = [*others, *pipeline.pipeline_rows(plan, card, others, inter_node_bytes_per_s, assumed)[0]]
    elif len(others) < len(ops):
        # Gradient traffic overlaps with the passes, so a faster pass can leave more of it exposed.
        exposed, _ = replicas.replica_rows(plan, card, [r for r in others if not r.collective], inter_node_bytes_per_s)
        ops = [*others, *map(assumed, exposed)]
    after = replace(start.result, ops=tuple(sorted(ops, key=lambda row: -row.ms)), call_costs=())
    shrink, spread = after.compute_ms / result.compute_ms, result.compute_range_ms
    after = replace(after, control=result.control and _control(result.control, result, after))
    assumptions = {key: describe_gain(gain) for key, gain in gains.items() if not isinstance(gain, Timings)}
    slower = any(is_slower(*(sum(map(_whole_ms, side)) for side in zip(*own, strict=True))) for own in changed.values())
    speedup, step_speedup = result.total_ms / after.total_ms, result.step_ms / after.step_ms
    return replace(
        after,
        warnings=(*after.warnings, *_warnings(gains, plan, changed)),
        compute_range_ms=spread and (spread[0] * shrink, spread[1] * shrink),
        what_if=WhatIf(
            assumptions | start.assumptions, result.total_ms, speedup, not (slower or start.slower), step_speedup
        ),
    )


def is_slower(before_ms: float, after_ms: float) -> bool:
    return after_ms > before_ms * (1 + ROUNDING)


def _whole_ms(row: OpRow) -> float:
    return row.ms + row.overlapped_ms


def _assumed(row: OpRow, gain: Gain) -> OpRow:
    if isinstance(gain, CallTime):
        # These rows hold only the part of the traffic that is exposed, which no time for a call describes.
        if row.block == replicas.BLOCK:
            return row
        new = replace(row, ms=row.calls * gain.ms, overlapped_ms=0.0, error_ms=row.error_ms and 0.0)
    elif isinstance(gain, int | float):
        error_ms = row.error_ms and row.error_ms / gain
        new = replace(row, ms=row.ms / gain, overlapped_ms=row.overlapped_ms / gain, error_ms=error_ms)
    else:
        new = replace(row, ms=min(row.ms, row.roofline_ms or row.ms), error_ms=row.error_ms and 0.0)
    return replace(new, backend=f"{row.backend} at {describe_gain(gain)}", source="extrapolated", kernels=())


def _warnings(gains: Gains, plan: Plan, changed: dict[str, list[tuple[OpRow, OpRow]]]) -> Iterator[str]:
    for key, pairs in changed.items():
        if gains[key] is not None and is_below_roofline([row for _, row in pairs]):
            yield below_roofline("--what-if", key)
        if isinstance(gains[key], CallTime):
            rows = {(row.op, row.block) for row, _ in pairs}
            own = [call for call in plan.calls if (OPS[call.op].family, row_block(call)) in rows]
            own += [call for call in plan.collectives if (row_op(call), call.block) in rows]
            yield from unlike_calls(key, own)


def below_roofline(option: str, key: str) -> str:
    return f"{option} puts {key} below its roofline, out of any kernel's reach"


def one_time_for_all(key: str) -> str:
    return f"--what-if {key} gives one time to calls of different shapes or passes; --timings takes a time for each"


def unlike_calls(key: str, calls: Sequence[Call]) -> list[str]:
    return [one_time_for_all(key)] * (len({(call.shape, timings.pass_of(call)) for call in calls}) > 1)


def _control(control: Control, before: Result, after: Result) -> Control:
    """A CUDA graph keeps its gaps between kernels. The host sets the eager rate, so that does not change."""
    kept = after.launches / before.launches if before.launches else 1.0
    graph_ms = control.graph_ms and after.compute_ms + kept * max(0.0, control.graph_ms - before.compute_ms)
    hz = 1e3 / graph_ms if graph_ms else None
    return replace(control, stages_ms=after.stages_ms(control.stages_ms), graph_ms=graph_ms, hz=hz)


def is_below_roofline(rows: Sequence[OpRow]) -> bool:
    """Whether any block is below it. Phases count together, because a backward pass's roofline is approximate."""
    blocks = {row.block for row in rows}
    return any(sum(row.ms - (row.roofline_ms or 0) for row in rows if row.block == block) < 0 for block in blocks)
