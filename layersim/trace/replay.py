"""Attributes the events of a CUDA graph's replay to op calls by their order, since they share one launch."""

from collections.abc import Container
from dataclasses import replace
from itertools import dropwhile

from layersim.trace.attribute import Event, IncompleteTrace, Span, Step, exclusive_ms


def match_replay(eager: Step, replay: Step, side: Container[int] = ()) -> Step:
    """Returns `replay` with the spans of the labelled eager step that the graph was captured from.

    `side` has the positions of the spans that the graph runs on a second stream. The two streams' kernels interleave
    freely, so the nth launch of a kernel and a grid in the replay is matched with the nth in the eager step.
    """
    launched = [*(event for span in eager.spans for event in span.events), *eager.unattributed]
    launched.sort(key=lambda event: event.start_us)
    # Before the graph itself, PyTorch may launch fills that set the random generator's state.
    ran = list(dropwhile(lambda event: "FillFunctor<long>" in event.name, replay.unattributed))
    if side:
        launched, ran = (sorted(events, key=_kind_and_grid) for events in (launched, ran))
    for place, (theirs, ours) in enumerate(zip(launched, ran, strict=False)):
        if _kind(theirs.name) != _kind(ours.name):
            raise IncompleteTrace(
                f"the graph's kernel {place} is {ours.name[:80]}, but the eager step's is {theirs.name[:80]}"
            )
    if len(ran) != len(launched):
        raise IncompleteTrace(f"the graph ran {len(ran)} kernels, but the eager step ran {len(launched)}")
    replayed = dict(zip(map(id, launched), ran, strict=True))
    if side:
        aside = {id(event) for at, span in enumerate(eager.spans) if at in side for event in span.events}
        for keys in (aside, replayed.keys() - aside):
            replayed |= _within_stream({key: replayed[key] for key in keys})
    spans = (Span(span.block, span.op, tuple(replayed[id(event)] for event in span.events)) for span in eager.spans)
    return Step(replay.name, tuple(spans), tuple(replayed[id(each)] for each in eager.unattributed), replay.elapsed_ms)


def _within_stream(events: dict[int, Event]) -> dict[int, Event]:
    """Gives each event its whole time, less any overlap with earlier events of the same stream."""
    keys = sorted(events, key=lambda key: events[key].start_us)
    times_ms = exclusive_ms([{"ts": events[key].start_us, "dur": events[key].duration_us} for key in keys])
    return {key: replace(events[key], ms=ms) for key, ms in zip(keys, times_ms, strict=True)}


def _kind_and_grid(event: Event) -> tuple[str, str]:
    """Both streams can launch the same GEMM kernel. A copy or a fill has a grid only in a graph."""
    return (kind := _kind(event.name)), "" if kind in ("memcpy", "memset") else event.grid


def _kind(name: str) -> str:
    """In a graph, copies and fills go by other names, such as `memcpy32_post`."""
    return name[:6].lower() if name.lower().startswith(("memcpy", "memset")) else name
