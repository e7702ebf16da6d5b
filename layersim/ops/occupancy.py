"""How long serial pieces of work take when they share a GPU's multiprocessors."""

import heapq
from collections.abc import Sequence

MULTIPROCESSORS = 132
"""The count in an H100 or H200. Estimates for other cards rely more on their neighbouring measurements."""


def makespan(lengths: Sequence[int], copies: int) -> float:
    """When the last piece ends, if `copies` of each length go in order to whichever multiprocessor is free."""
    if len(lengths) * copies > 8 * MULTIPROCESSORS:
        return max(max(lengths), sum(lengths) * copies / MULTIPROCESSORS)
    # Each entry is a time, and the number of multiprocessors that come free then.
    free = [(0, MULTIPROCESSORS)]
    for length in lengths:
        left = copies
        while left:
            start, count = heapq.heappop(free)
            taken = min(left, count)
            heapq.heappush(free, (start + length, taken))
            if count > taken:
                heapq.heappush(free, (start, count - taken))
            left -= taken
    return max(free)[0]
