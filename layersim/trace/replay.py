"""Attributes the events of a CUDA graph's replay to op calls by their order, since they share one launch."""

from itertools import dropwhile

from layersim.trace.attribute import IncompleteTrace, Span, Step


def match_replay(eager: Step, replay: Step) -> Step:
    """Returns `replay` with the spans of the labelled eager step that the graph was captured from."""
    launched = [*(event for span in eager.spans for event in span.events), *eager.unattributed]
    launched.sort(key=lambda event: event.start_us)
    expected = [event.name for event in launched]
    # Before the graph itself, PyTorch may launch fills that set the random generator's state.
    ran = list(dropwhile(lambda event: "FillFunctor<long>" in event.name, replay.unattributed))
    found = [event.name for event in ran]
    for place, (theirs, ours) in enumerate(zip(expected, found, strict=False)):
        if _kind(theirs) != _kind(ours):
            raise IncompleteTrace(f"the graph's kernel {place} is {ours[:80]}, but the eager step's is {theirs[:80]}")
    if len(found) != len(expected):
        raise IncompleteTrace(f"the graph ran {len(found)} kernels, but the eager step ran {len(expected)}")
    replayed = dict(zip(map(id, launched), ran, strict=True))
    spans = (Span(span.block, span.op, tuple(replayed[id(event)] for event in span.events)) for span in eager.spans)
    return Step(replay.name, tuple(spans), tuple(replayed[id(each)] for each in eager.unattributed), replay.elapsed_ms)


def _kind(name: str) -> str:
    """In a graph, copies and fills go by other names, such as `memcpy32_post`."""
    return name[:6].lower() if name.lower().startswith(("memcpy", "memset")) else name
