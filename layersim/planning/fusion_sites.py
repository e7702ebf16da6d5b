"""Finds the places in a step where one kernel can replace several calls, or the reason why there is none."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from inspect import signature

from torch import Tensor

from layersim.blocks.fusing import Caller, Role, Schedule
from layersim.ops import OPS
from layersim.ops.base import storages
from layersim.ops.fusion import JOIN, Chain
from layersim.ops.fusion_wiring import Link
from layersim.planning.dataflow import Node
from layersim.spec.errors import LayersimError, listing

Site = tuple[Node, ...]
"""The calls that one fused call replaces."""


class CannotFuse(LayersimError):
    def __init__(self, name: str, reason: str, progress: tuple[int, ...] = ()) -> None:
        """Of the reasons at several places, the one with the most `progress` is shown."""
        super().__init__(name, reason, progress)
        self.progress = progress

    def __str__(self) -> str:
        return f"{self.args[0]} cannot be fused: {self.args[1]}"


@dataclass(frozen=True)
class Search:
    sites: list[Site]
    refusal: CannotFuse | None
    """Why there are no sites."""


def chain_at(site: Site) -> Chain:
    chain = OPS[JOIN.join(node.op.name for node in site)]
    assert isinstance(chain, Chain)
    return chain


def search(nodes: Sequence[Node], name: str, taken: Collection[Node] = ()) -> Search:
    """A part that is named by its family stands for any variant. `taken` are the calls that are fused already."""
    names, taken = name.split(JOIN), set(taken)
    for part in names:
        if not any(node.op.answers_to(part) for node in nodes):
            families = listing(dict.fromkeys(node.op.family for node in nodes), "and")
            return Search([], CannotFuse(name, f"this step has no {part} op; it has {families}"))
    sites, refusals = list[Site](), list[CannotFuse]()
    for first in (node for node in nodes if node.op.answers_to(names[0])):
        try:
            site = _site_from(first, name, nodes)
        except CannotFuse as refusal:
            refusals.append(refusal)
            continue
        if shared := [node for node in site if node in taken]:
            refusals.append(CannotFuse(name, f"its {shared[0].op.name} is part of another fused op", (len(names),)))
        else:
            sites.append(site)
            taken.update(site)
    return Search(sites, None if sites else max(refusals, key=lambda refusal: refusal.progress))


def sites_of(nodes: Sequence[Node], fusions: Iterable[str]) -> list[Site]:
    """The sites of fused ops that are named exactly."""
    found: list[Site] = []
    for name in fusions:
        sites = search(nodes, name, {node for site in found for node in site}).sites
        found += [site for site in sites if chain_at(site).name == name]
    return found


def schedule(nodes: Sequence[Node], fusions: Iterable[str]) -> Schedule:
    sites = enumerate(sites_of(nodes, fusions))
    roles = {node: Role(chain_at(site), number, node.result) for number, site in sites for node in site}
    found: dict[Caller, list[Role | None]] = {}
    for node in nodes:
        found.setdefault(node.caller, []).append(roles.get(node))
    return {caller: tuple(own) for caller, own in found.items() if any(own)}


def _site_from(first: Node, name: str, nodes: Sequence[Node]) -> Site:
    site = [first]
    for part in name.split(JOIN)[1:]:
        last = site[-1]
        if not (node := next((reader for reader in last.readers if reader.op.answers_to(part)), None)):
            near = any(other.block == last.block and other.op.answers_to(part) for other in nodes)
            raise CannotFuse(name, _not_consecutive(last, part, near), (len(site), near, bool(last.readers)))
        for rank, why_not in enumerate((_other_block, _needed_elsewhere, _changed_between), 2):
            if reason := why_not(last, node):
                raise CannotFuse(name, reason, (len(site), rank))
        site.append(node)
    if reason := _other_rows(site) or _order_matters(site, nodes):
        raise CannotFuse(name, reason, (len(site),))
    if JOIN.join(node.op.name for node in site) not in OPS:
        raise CannotFuse(name, f"the arguments of {_names(site)} do not join into one signature", (len(site),))
    return tuple(site)


def _names(nodes: Iterable[Node]) -> str:
    return listing(dict.fromkeys(node.op.name for node in nodes), "and")


def _not_consecutive(last: Node, part: str, near: bool) -> str:
    if not near:
        return f"the ops are not consecutive: {last.op.name} is in block {last.block}, and {part} is in other blocks"
    goes = f"the result of {last.op.name} goes to {_names(last.readers)}" if last.readers else ""
    return (
        f"the ops are not consecutive: {goes or f'no op reads a result of {last.op.name}'}, and {part} does not read it"
    )


def _other_block(last: Node, node: Node) -> str | None:
    if last.block == node.block:
        return None
    return (
        f"the ops are in different blocks: {last.op.name} is in {last.block}, and {node.op.name} is in {node.block}. "
        "A block ends with the all-reduce and the norm that follow it"
    )


def _needed_elsewhere(last: Node, node: Node) -> str | None:
    others = [reader for reader in last.readers if reader is not node]
    if not (others or last.returned):
        return None
    return f"the result of {last.op.name} is also needed by {_names(others) if others else 'the caller of the model'}"


def _changed_between(last: Node, node: Node) -> str | None:
    """The fused op's reference must pass on exactly what the block does."""
    link, own = Link.between(last.op, node.op), storages(last.results)
    read = [at for at, arg in enumerate(node.args) if isinstance(arg, Tensor) and arg.untyped_storage() in own]
    if read != list(link.positions):
        names = list(signature(node.op.reference).parameters)
        found, usual = (
            listing((names[at] for at in each if at < len(names)), "and") for each in (read, link.positions)
        )
        return (
            f"the result of {last.op.name} enters {node.op.name} as {found}, and a fused op passes it only as {usual}"
        )
    for at, passed in zip(read, link.passed(last.result), strict=True):
        arg = node.args[at]
        if (arg.untyped_storage(), arg.shape, arg.stride()) != (
            passed.untyped_storage(),
            passed.shape,
            passed.stride(),
        ):
            return f"the block splits or reshapes the result of {last.op.name} before {node.op.name} reads it"
    return None


def _other_rows(site: Sequence[Node]) -> str | None:
    rows = {node.op.shape(*node.args).tokens for node in site}
    by_sequence = any(node.op.name in ("last_tokens", "state_load") for node in site[1:])
    return "its parts do not work on the same rows" if len(rows) > 1 or by_sequence else None


def _order_matters(site: Sequence[Node], nodes: Sequence[Node]) -> str | None:
    """The fused call runs where its last part did, so the earlier parts move past the calls in between."""
    for moved in site[:-1]:
        for other in (node for node in nodes[moved.position : site[-1].position] if node not in site):
            for writer, reader in ((moved, other), (other, moved)):
                if storages(writer.args[at] for at in writer.op.updates + writer.op.consumes) & storages(reader.args):
                    return f"the ops are not consecutive: {other.op.name} runs between them, and uses the same memory"
    return None
