"""The requests that decode. Every step advances all of them, so their counts are kept in arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

BytesFor = Callable[[Any], Any]
"""The caches that a sequence with this many tokens holds, with its recurrent states. It also takes an array."""


@dataclass(eq=False, slots=True)
class ServedRequest:
    """While it decodes, the `DecodeBatch` keeps its counts, and writes them back when it leaves."""

    prompt_tokens: int
    output_tokens: int
    arrived_ms: float = 0.0
    first_token_ms: float = 0.0
    last_token_ms: float = 0.0
    generated: int = 0
    decode_steps: int = 0
    cached: int = 0
    """Its tokens in the KV cache. Preemption drops them, and they are then computed again."""
    held_bytes: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.generated


class DecodeBatch:
    """The requests in order of age, the oldest first. A step decodes the first `count` of them."""

    def __init__(self, most: int, accepted: float) -> None:
        self.requests: list[ServedRequest] = []
        self._accepted, self._counts = accepted, np.zeros((4, most), np.int64)
        self.cached, self.held_bytes, self._left, self._steps = self._counts

    def add(self, request: ServedRequest) -> None:
        left = request.output_tokens - request.generated
        self._counts[:, len(self.requests)] = request.cached, request.held_bytes, left, request.decode_steps
        self.requests.append(request)

    def pop(self, index: int) -> ServedRequest:
        request, end = self.requests.pop(index), len(self.requests)
        request.cached, request.held_bytes, left, request.decode_steps = self._counts[:, index].tolist()
        request.generated = request.output_tokens - max(0, left)
        self._counts[:, index:end] = self._counts[:, index + 1 : end + 1]
        return request

    def mean_context(self, count: int) -> float:
        """A context includes the token that is being decoded."""
        return (int(np.add.reduce(self.cached[:count])) + count) / max(1, count)

    def fewest_left(self, count: int) -> int:
        return int(self._left[self._left[:count].argmin()])

    def gains(self, count: int, steps: int) -> int | NDArray[np.int64]:
        """The tokens that each one's next steps yield. A step yields a whole number, and their mean is `accepted`."""
        if self._accepted == 1 or not steps:
            return steps
        done = self._steps[:count]
        return ((done + steps) * self._accepted).astype(np.int64) - (done * self._accepted).astype(np.int64)

    def advance(self, count: int, steps: int) -> list[ServedRequest]:
        """Returns those that have finished, which leave the batch."""
        gains, left = self.gains(count, steps), self._left[:count]
        self.cached[:count] += gains
        self._steps[:count] += steps
        left -= gains
        return [self.pop(index) for index in (left <= 0).nonzero()[0][::-1].tolist()]
