"""Finds each launch's callers: the scopes around it and, in a backward node, those around its forward op."""

from collections import defaultdict

from layersim.trace.matching import find_idioms
from layersim.trace.rules import GRADIENT_SUM, IDIOM, OPTIMIZER_STEP
from layersim.trace.timeline import RUNNING_NODE, Record, correlation, enclosing, end

_NODE = "autograd node"
"""In a list of callers, this marks the end of those that came from the node's forward op."""
_GRADIENT_SUMS = ("aten::add", "aten::add_")
_GRADIENT_CASTS = ("aten::sum", "aten::to")
"""With these operators autograd gives a node's result the shape and dtype of the forward op's input."""

Callers = tuple[str, ...]
"""The names of the scopes, with the outermost first."""


def with_node_scopes(scopes: list[Record]) -> list[Record]:
    """Adds a scope around each autograd node and the sums of its results, if the profiler recorded none.

    `scopes` and the result are `in_order`.
    """
    if any(scope["name"].startswith(RUNNING_NODE) for scope in scopes):
        return scopes
    marked: list[Record] = []
    latest: dict[str, Record] = {}
    for scope, outer in zip(scopes, enclosing(scopes, scopes), strict=True):
        if "is_node" in scope:
            latest[scope["tid"]] = {**scope, "name": RUNNING_NODE + scope["name"]}
            marked.append(latest[scope["tid"]])
        elif outer is None and (node := latest.pop(scope["tid"], None)) and scope["name"] in _GRADIENT_SUMS:
            node["dur"] = end(scope) - node["ts"]
            latest[scope["tid"]] = node
        marked.append(scope)
    return marked


def launch_callers(scopes: list[Record], launches: list[Record]) -> dict[int | None, Callers]:
    """Maps each launch's correlation id to its callers. Both lists must be `in_order`."""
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
    """Returns each scope's callers and itself, keyed by its `id`, and whether an optimizer ran forward ops."""
    idioms = find_idioms(scopes)
    chains: dict[int, Callers] = {}
    causes: dict[int, Callers] = {}
    # The keys are whether the op ran in a backward pass and its sequence number, and then its thread.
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
            # The forward op's callers are left out here, because hooks run in this scope too.
            chain: Callers = (RUNNING_NODE,)
        elif outer and outer["name"] == RUNNING_NODE + name:
            chain = (RUNNING_NODE, *causes[id(outer)], name, _NODE)
        elif id(outer) in causes and name in _GRADIENT_SUMS:
            chain = (RUNNING_NODE, *causes[id(outer)], GRADIENT_SUM)
        elif id(outer) in causes and name in _GRADIENT_CASTS:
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
