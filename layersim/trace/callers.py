"""What each launch was called by: the scopes around it, and for a backward node those of its forward op."""

from collections import defaultdict

from layersim.trace.matching import find_idioms
from layersim.trace.nodes import GRADIENT_SUMS
from layersim.trace.rules import GRADIENT_SUM, IDIOM, OPTIMIZER_STEP
from layersim.trace.timeline import RUNNING_NODE, Record, correlation, enclosing

_NODE = "autograd node"
"""Among callers, the end of those that a backward node brings."""
_FITTINGS = ("aten::sum", "aten::to")
"""How autograd gives a node's result the shape and dtype of the forward op's input."""

Callers = tuple[str, ...]
"""Outermost first."""


def launch_callers(scopes: list[Record], launches: list[Record]) -> dict[int | None, Callers]:
    """By correlation. Both lists must be `in_order`."""
    shared: dict[Callers, Callers] = {}
    chains, has_closure = _chains(scopes, shared)
    callers = {}
    for launch, scope_around in zip(launches, enclosing(scopes, launches), strict=True):
        chain = chains.get(id(scope_around), ())
        if "GraphLaunch" in launch["name"]:
            # A graph's kernels come from many ops, and the scope around its replay is none of them.
            chain = (RUNNING_NODE,) if RUNNING_NODE in chain else ()
        elif has_closure:
            # An optimizer that is given a closure runs the whole model inside its step.
            chain = tuple(caller for caller in chain if not caller.startswith(OPTIMIZER_STEP))
        callers[correlation(launch)] = shared.setdefault(chain, chain)
    return callers


def _chains(scopes: list[Record], shared: dict[Callers, Callers]) -> tuple[dict[int, Callers], bool]:
    """Each scope's callers, itself included, by its `id`; and whether an optimizer ran forward ops."""
    idioms = find_idioms(scopes)
    chains: dict[int, Callers] = {}
    causes: dict[int, Callers] = {}
    # By whether a backward pass ran the op, and its number; then by thread.
    forward: dict[tuple[bool, int | None], dict[str, Callers]] = defaultdict(dict)
    has_closure = False
    for scope, outer in zip(scopes, enclosing(scopes, scopes), strict=True):
        name, above = scope["name"], chains.get(id(outer), ())
        own = (IDIOM + idioms[id(scope)], name) if id(scope) in idioms else (name,)
        if name.startswith(RUNNING_NODE):
            # Checkpointing numbers its ops on autograd's thread, and their nodes run, if at all, inside another node.
            # Apart from that, each thread numbers its own nodes, so a number that two have used proves nothing.
            makers = list(forward.get((RUNNING_NODE in above, scope.get("sequence")), {}).values())
            causes[id(scope)] = makers[0] if len(makers) == 1 else ()
            # Not the cause: hooks run here too, and are no part of the op.
            chain: Callers = (RUNNING_NODE,)
        elif outer and outer["name"] == RUNNING_NODE + name:
            chain = (RUNNING_NODE, *causes[id(outer)], name, _NODE)
        elif id(outer) in causes and name in GRADIENT_SUMS:
            chain = (RUNNING_NODE, *causes[id(outer)], GRADIENT_SUM)
        elif id(outer) in causes and name in _FITTINGS:
            chain = (RUNNING_NODE, *causes[id(outer)], name)
        elif "sequence" in scope:
            if _NODE in above:
                # Checkpointing runs forward ops again inside whichever node first needs their outputs.
                above = (RUNNING_NODE, *above[above.index(_NODE) + 1 :])
            chain = (*above, *own)
            # Several ops can carry one number, and the last of them made the node.
            forward[RUNNING_NODE in above, scope["sequence"]][scope["tid"]] = shared.setdefault(chain, chain)
            has_closure = has_closure or any(caller.startswith(OPTIMIZER_STEP) for caller in above)
        else:
            chain = (*above, *own)
        chains[id(scope)] = shared.setdefault(chain, chain)
    return chains, has_closure
