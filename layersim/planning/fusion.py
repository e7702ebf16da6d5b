"""Applies the fused ops that a user names, such as `conv+gdn_inputs`, to the plans of steps."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace

from layersim.ops import OPS, Op, find_op
from layersim.ops.fusion import JOIN
from layersim.planning.fusion_sites import CannotFuse, Search, Site, chain_at, search, sites_of
from layersim.planning.plan import Plan
from layersim.spec.calls import Call
from layersim.spec.errors import listing


def fused_calls(plan: Plan, name: str) -> tuple[Op, list[tuple[Call, tuple[int, ...]]]]:
    """The fused op, and each of its calls with the positions in `plan.calls` that it replaces. Raises `CannotFuse`.

    A training step has a call for each phase. A call that is fused already replaces itself.
    """
    asked = find_op(name)
    if asked.joins:
        return asked, _own_fusion(plan, asked)
    if own := [at for at, call in enumerate(plan.calls) if OPS[call.op].answers_to(asked.name)]:
        return OPS[plan.calls[own[0]].op], [(plan.calls[at], (at,)) for at in own]
    name = asked.name
    if (found := _search(plan, name)).refusal:
        raise found.refusal
    if asked.communicates:
        raise CannotFuse(
            name,
            "an estimate times a collective apart from the calls around it; give each part its own --what-if, or "
            "measure a kernel for it under torchrun",
        )
    # Equal calls cost the same, so each part takes the first one that is still free.
    free: dict[Call, list[int]] = {}
    for at, call in enumerate(plan.calls):
        free.setdefault(call.unfrozen, []).append(at)
    calls = []
    for phase in dict.fromkeys(call.phase for call in plan.calls):
        for site in found.sites:
            parts = [Call(node.block, node.op.name, node.op.shape(*node.args), phase, node.lane) for node in site]
            if all(free.get(part) for part in parts):
                calls.append((_call_at(site, phase), tuple(free[part].pop(0) for part in parts)))
    return chain_at(found.sites[0]), calls


def _own_fusion(plan: Plan, op: Op) -> list[tuple[Call, tuple[int, ...]]]:
    """Finds the calls of a built-in fusion such as `norm_fp8`, by comparing with a plan that uses it everywhere."""
    apart = frozenset(pair for pair in plan.precision.apart if pair[1] != op.name)
    fused = plan if apart == plan.precision.apart else plan.changed(precision=replace(plan.precision, apart=apart))
    sites: list[tuple[Call, list[int]]] = []
    coming = deque(fused.calls)
    for at, call in enumerate(plan.calls):
        if coming and coming[0].op == op.name and call.op in (op.name, op.family):
            sites.append((coming.popleft(), [at]))
        elif coming and coming[0] == call:
            coming.popleft()
        elif sites and call.op == "quantize":
            sites[-1][1].append(at)
        else:
            raise CannotFuse(op.joins, f"its {op.family} is part of another fused op")
    if not sites:
        raise CannotFuse(op.joins, f"this step quantises the result of no {op.family} op to FP8")
    # The last norm that is built stands for norms that more layers follow, so it takes the first layer's `quantize`.
    spare: list[int] = []
    for call, positions in sites:
        if call.block == plan.calls[0].block:
            spare = positions
        elif len(positions) == 1 and len(spare) > 1 and plan.calls[positions[0]] != call:
            positions.append(spare.pop())
    return [(call, tuple(positions)) for call, positions in sites]


def _call_at(site: Site, phase: str) -> Call:
    chain = chain_at(site)
    shape = chain.shape(*chain.wiring.joined([node.args for node in site]))
    return Call(site[-1].block, chain.name, shape, phase, site[-1].lane)


def _search(plan: Plan, name: str) -> Search:
    nodes = plan.mode.dataflow(plan.rank, plan.layers, plan.seqlens, plan.chunk, plan.precision)
    return search(nodes, name, {node for site in sites_of(nodes, plan.precision.fusions) for node in site})


def _undone(plan: Plan, name: str) -> frozenset[tuple[str, str]]:
    """The package's own fusions that hide a part. They give way, so a signature never depends on the preset."""
    names = name.split(JOIN)
    return frozenset(
        (c.block, c.op) for c in plan.calls if OPS[c.op].fused and OPS[c.op].family in names and c.op not in names
    )


def _with(plan: Plan, apart: frozenset[tuple[str, str]], fusions: Collection[str] = ()) -> Plan:
    old = plan.precision
    new = replace(old, apart=old.apart | apart, fusions=(*old.fusions, *fusions))
    return plan if new == old else plan.changed(precision=new)


def fused_plans(plans: Sequence[Plan], name: str, one_signature: bool, only: Collection[str] = ()) -> list[Plan]:
    """Fuses the ops in each plan that allows it, and raises `CannotFuse` if none does.

    A family's name stands for its variants. Those take other arguments, so a user's function, which has
    `one_signature`, serves only the ops that it names if any step has those, and otherwise the only variant.
    A library's kernel serves `only` the variants that it was written for.
    """
    searches = [_search(_with(plan, _undone(plan, name)), name) for plan in plans]
    variants = list(dict.fromkeys(chain_at(site).name for found in searches for site in found.sites))
    if not variants:
        raise max((found.refusal for found in searches if found.refusal), key=lambda refusal: refusal.progress)
    if only and not set(only).intersection(variants):
        raise CannotFuse(
            name, f"that kernel is for {listing(only, 'and')}, and this step has {listing(variants, 'and')}"
        )
    if only:
        variants = [variant for variant in variants if variant in only]
    elif one_signature and name in variants:
        variants = [name]
    elif one_signature and len(variants) > 1:
        raise CannotFuse(name, f"it stands for {listing(variants, 'and')}, which take different arguments; name one")

    def fused(plan: Plan, found: Search) -> Plan:
        sites = [site for site in found.sites if chain_at(site).name in variants]
        blocks = {site[0].block for site in sites}
        apart = frozenset(pair for pair in _undone(plan, name) if pair[0] in blocks)
        return _with(plan, apart, dict.fromkeys(chain_at(site).name for site in sites))

    return list(map(fused, plans, searches))
