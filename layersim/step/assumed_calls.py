"""Puts assumed calls in the place of a step's own: those of a fusion that is not yet written, or a file's times."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from layersim.backends import find_backend
from layersim.backends.roofline import Work, least_work
from layersim.ops import OPS, Op, find_op
from layersim.planning.plan import Plan
from layersim.spec.calls import Call
from layersim.spec.errors import LayersimError, listing
from layersim.spec.io.timings import Timings
from layersim.spec.request.what_if import TIMINGS, CallTime, Gain, Gains, describe_gain, is_inside, op_and_block
from layersim.spec.results.step import UNATTRIBUTED, KernelRow, OpRow, Result
from layersim.step import timings, what_if
from layersim.step.call_costs import costs_of
from layersim.step.named_calls import Site, calls_in
from layersim.step.rows import CallCost, compute_row
from layersim.step.setup import Setup


@dataclass(frozen=True)
class _Assumed:
    key: str
    """The op or the fusion, as the user named it."""
    gain: Gain
    call: Call
    positions: Sequence[int]
    ms: float

    @property
    def op(self) -> Op:
        return OPS[self.call.op]

    @property
    def option(self) -> str:
        return TIMINGS if isinstance(self.gain, Timings) else "--what-if"


def with_what_if(setup: Setup, result: Result, gains: Gains) -> Result:
    """Applies every kind of gain to one step."""
    if not any(what_if.replaces_calls(*each) for each in gains.items()):
        return setup.with_what_if(result, gains)
    plan, costs = setup.plan, costs_of(setup, result)
    assumed, warnings = list(_fusions(setup, gains, costs)), list[str]()
    if isinstance(file := gains.get(TIMINGS), Timings):
        assumed += _timed(setup, file, warnings)
    _require_apart(assumed, gains, plan)
    slower = False
    for key in dict.fromkeys(each.key for each in assumed):
        own = [each for each in assumed if each.key == key]
        before_ms = sum(plan.repeats(plan.calls[at]) * costs[at].ms for each in own for at in each.positions)
        slower |= what_if.is_slower(before_ms, sum(plan.repeats(each.call) * each.ms for each in own))
        if own[0].gain is not None and what_if.is_below_roofline(_rows(setup, own)):
            warnings.append(what_if.below_roofline(own[0].option, key))
        if isinstance(own[0].gain, CallTime):
            warnings += what_if.unlike_calls(key, [each.call for each in own])
        if any(plan.calls[at].lane == "main" != each.call.lane for each in own for at in each.positions):
            warnings.append(f"{key} needs the shared expert's result, so that expert no longer runs beside it")
    rest, kept = _without(setup, result, costs, assumed)
    replaced = what_if.Replaced(
        replace(rest, warnings=(*result.warnings, *warnings)),
        replace(plan, calls=(*kept, *(each.call for each in assumed))),
        _rows(setup, assumed),
        {each.key: describe_gain(each.gain) for each in assumed},
        slower,
    )
    return what_if.apply(result, gains, plan, setup.card, setup.request.inter_node_bytes_per_s, replaced)


def _fusions(setup: Setup, gains: Gains, costs: Sequence[CallCost]) -> Iterator[_Assumed]:
    """A speedup is over the sum of the parts' times. A block's gain wins over that of the whole fusion."""
    plan, taken = setup.plan, set[tuple[str, int]]()
    for key in sorted((key for key in gains if "+" in key), key=len, reverse=True):
        gain, (name, block) = gains[key], op_and_block(key)
        for call, positions in calls_in(plan, name):
            if (name, positions[0]) in taken or not is_inside(what_if.row_block(call), block):
                continue
            taken.add((name, positions[0]))
            # Parts in different blocks may stand for different numbers of the whole model's calls.
            ms = sum(plan.repeats(plan.calls[at]) * costs[at].ms for at in positions) / plan.repeats(call)
            if isinstance(gain, CallTime):
                ms = gain.ms
            elif isinstance(gain, int | float):
                ms /= gain
            else:
                ms = min(ms, _least(setup, (call, positions)).ms or ms)
            yield _Assumed(key, gain, call, positions, ms)


def _timed(setup: Setup, file: Timings, warnings: list[str]) -> list[_Assumed]:
    found = []
    for name in file.ops:
        if sites := calls_in(setup.plan, name, exact=True):
            times_ms, unstated = timings.look_up(file, name, (call for call, _ in sites), setup.plan, setup.card)
            found += [_Assumed(name, file, call, at, times_ms[call]) for call, at in sites if call in times_ms]
            warnings += unstated
            if untimed := {timings.pass_of(call): None for call, _ in sites if call not in times_ms}:
                warnings.append(f"{file.name} has no {listing(untimed)} pass of {name}, so the step keeps its own")
    timed = {find_op(name).name: find_op(name).family for name in file.ops}
    others = {
        call.op: None for call in setup.plan.calls if OPS[call.op].family in timed.values() and call.op not in timed
    }
    warnings += [f"{file.name} has no row for {name}, so the step keeps its own" for name in others]
    warnings.append(
        f"the times in {file.name} (column {file.column}) were taken alone, which is more favourable than inside a "
        f"layer, where the card runs at a lower clock; they also hold only if they were taken on {setup.card.name}"
    )
    return found


def _require_apart(assumed: Sequence[_Assumed], gains: Gains, plan: Plan) -> None:
    """Refuses two assumptions about one call. A part's own gain is no conflict, since it skips the fused calls."""
    owners: dict[int, _Assumed] = {}
    for each in assumed:
        for at in each.positions:
            if (other := owners.setdefault(at, each)) is not each:
                raise LayersimError(
                    f"{other.option} {other.key} and {each.option} {each.key} both replace the "
                    f"{plan.calls[at].op} of the block {each.call.block}; give one of them"
                )
        if key := what_if.key_for(gains, plan, each.op.family, what_if.row_block(each.call)):
            raise LayersimError(f"--what-if {key} and {each.option} {each.key} set the same time; give one of them")


def _without(
    setup: Setup, result: Result, costs: Sequence[CallCost], assumed: Sequence[_Assumed]
) -> tuple[Result, tuple[Call, ...]]:
    """The result and the calls that remain. A fusion takes one launch, and a timed op as many as before."""
    plan, kernels = setup.plan, [cost.kernels for cost in costs]
    for each in (each for each in assumed if len(each.positions) > 1):
        # An engine runs a sequential op outside its CUDA graphs, and so it would run the fusion.
        home = max(each.positions, key=lambda at: OPS[plan.calls[at].op].sequential)
        launches = min(1, sum(kernel.calls for at in each.positions for kernel in kernels[at]))
        for at in each.positions:
            kernels[at] = (KernelRow(each.key, launches, each.ms),) if at == home else ()
    saved = sum(
        plan.runs(call) * (sum(kernel.calls for kernel in cost.kernels) - sum(kernel.calls for kernel in now))
        for call, cost, now in zip(plan.calls, costs, kernels, strict=True)
    )
    gone = {at for each in assumed for at in each.positions}
    kept = [at for at in range(len(costs)) if at not in gone]
    calls = tuple(plan.calls[at] for at in kept)
    rows = replace(setup, plan=replace(plan, calls=calls)).op_rows([costs[at] for at in kept])
    rows += [row for row in result.ops if row.collective or row.op == UNATTRIBUTED]
    host = plan.host(setup.engine, kernels)
    return replace(result, ops=tuple(rows), host=host, launches=result.launches - round(saved)), calls


def _least(setup: Setup, site: Site) -> Work:
    last = setup.plan.calls[site[1][-1]]
    backend = find_backend(last.op, setup.choice[last.block, last.op])
    return least_work(site[0], backend, setup.request.values, setup.card)


def _rows(setup: Setup, assumed: Sequence[_Assumed]) -> tuple[OpRow, ...]:
    groups: dict[tuple[str, ...], list[_Assumed]] = {}
    for each in assumed:
        call = each.call
        groups.setdefault((each.key, what_if.row_block(call), call.phase, each.op.dtype(call.shape)), []).append(each)
    return tuple(_row(setup, group) for group in groups.values())


def _row(setup: Setup, group: Sequence[_Assumed]) -> OpRow:
    first, described = group[0], describe_gain(group[0].gain)
    return compute_row(
        setup.plan,
        setup.card,
        first.op.joins or first.op.family,
        described if isinstance(first.gain, Timings) else f"fused at {described}",
        first.op.dtype(first.call.shape),
        [(each.call, CallCost(each.ms, "extrapolated")) for each in group],
        [_least(setup, (each.call, each.positions)) for each in group],
    )
