"""Attributes a backward pass's GPU events to the forward op calls that created its autograd nodes.

Autograd numbers its nodes as it makes them, and the profiler records that number when one is run.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from layersim.trace.attribute import Span
from layersim.trace.labels import op_label
from layersim.trace.timeline import HOST, RUNNING_NODE, Trace, enclosing, in_order

_NUMBER = "Sequence number"
_NODE = ""
"""The block name of a node's span. No model can have a block with this name."""
_WEIGHT = "AccumulateGrad"


@dataclass(frozen=True)
class Cause:
    call: int
    """The index of the forward call. For autograd's own work it is the call whose node ran last."""
    own: bool
    """Whether that call made the node. If not, autograd was adding or copying between ops."""
    into_weight: bool = False


def with_node_labels(trace: Trace) -> Trace:
    """Labels each node, so that `attribute` gives it a span. Calls recomputed inside a node keep their own spans."""
    records = trace["traceEvents"]
    nodes = in_order(r for r in records if r.get("cat") in HOST and r["name"].startswith(RUNNING_NODE))
    labels = [
        {**node, "name": op_label(_NODE, _WEIGHT if _WEIGHT in node["name"] else str(node["args"].get(_NUMBER, -1)))}
        for node, outer in zip(nodes, enclosing(nodes, nodes), strict=True)
        if outer is None
    ]
    return {**trace, "traceEvents": [*records, *labels]}


def is_node(span: Span) -> bool:
    return span.block == _NODE


def causes(nodes: Sequence[Span], made: Sequence[range]) -> Iterator[Cause]:
    """Finds each node's cause. `made` holds the sequence numbers of each call's nodes, in rising order."""
    starts, last = [numbers.start for numbers in made], len(made) - 1
    for node in nodes:
        number = -1 if node.op == _WEIGHT else int(node.op)
        call = bisect_right(starts, number) - 1
        if own := call >= 0 and number in made[call]:
            last = call
        yield Cause(last, own, node.op == _WEIGHT)
