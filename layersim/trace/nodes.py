"""Mark autograd's nodes in a trace whose profiler recorded no scope around them."""

from layersim.trace.timeline import RUNNING_NODE, Record, enclosing, end

GRADIENT_SUMS = ("aten::add", "aten::add_")


def with_node_scopes(scopes: list[Record]) -> list[Record]:
    """A scope holds its node and the sums of the node's results. `scopes` and the result are `in_order`."""
    if any(scope["name"].startswith(RUNNING_NODE) for scope in scopes):
        return scopes
    marked: list[Record] = []
    latest: dict[str, Record] = {}
    for scope, outer in zip(scopes, enclosing(scopes, scopes), strict=True):
        if "is_node" in scope:
            latest[scope["tid"]] = {**scope, "name": RUNNING_NODE + scope["name"]}
            marked.append(latest[scope["tid"]])
        elif outer is None and (node := latest.pop(scope["tid"], None)) and scope["name"] in GRADIENT_SUMS:
            node["dur"] = end(scope) - node["ts"]
            latest[scope["tid"]] = node
        marked.append(scope)
    return marked
