from math import inf

from layersim.trace.timeline import GPU


def busy_ms(trace):
    """The union of all GPU-busy intervals, labelled or not."""
    total_us, until = 0.0, -inf
    for start, duration in sorted((r["ts"], r["dur"]) for r in trace["traceEvents"] if r.get("cat") in GPU):
        total_us += max(0.0, duration - max(0.0, until - start))
        until = max(until, start + duration)
    return total_us / 1e3
