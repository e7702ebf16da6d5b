"""Continuous batching as in vLLM, with chunked prefill, and a KV capacity with queueing and preemption."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from layersim.serving.batch import BytesFor, DecodeBatch, ServedRequest
from layersim.spec.request.decoding import Drafts
from layersim.spec.request.workload import Piece


class Step(NamedTuple):
    prompts: tuple[Piece, ...]
    """The prompt tokens that sequences add, and those that they already have in the cache."""
    decoding: int
    """The sequences that decode."""
    context: float
    """Their mean context."""
    repeats: int = 1
    """The number of such steps in a row."""
    mean_tokens: float | None = None
    """The mean over the replicas that share experts with this one, if their steps differ. None has more than this."""


class Chosen(NamedTuple):
    decoding: int
    """The oldest requests that decode."""
    prompts: dict[ServedRequest, int]
    """The tokens that each of the others adds."""


@dataclass
class Scheduler:
    token_budget: int
    most_sequences: int
    free_bytes: int
    bytes_for: BytesFor
    drafts: Drafts = field(default_factory=Drafts)
    prefix: int = 0
    """The tokens of each prompt that are found in the prefix cache."""
    mixed_steps: bool = True
    """Without them, as in SGLang, prompts get steps of their own while the decoding requests wait."""
    waiting: deque[ServedRequest] = field(default_factory=deque)
    prefilling: list[ServedRequest] = field(default_factory=list)
    """The oldest first. Prompts end in that order, so all are newer than the requests that decode."""
    preemptions: int = 0
    most_running: int = 0
    least_free_bytes: float = math.inf

    def __post_init__(self) -> None:
        self.batch, self.width = DecodeBatch(self.most_sequences, self.drafts.accepted), 1 + self.drafts.count

    @property
    def running(self) -> int:
        return len(self.batch.requests) + len(self.prefilling)

    def schedule(self) -> Chosen:
        """Chooses each request's tokens for the next step. Running requests go first, and the newest are preempted."""
        if not self.mixed_steps and (prompts := self._prompts(self.token_budget, self.preemptions)):
            return Chosen(0, prompts)
        preemptions, decoding, most = self.preemptions, self.batch.requests, self.token_budget // self.width
        while (count := min(len(decoding), most)) and not self._hold(count, 1):
            self._preempt()
        # A token is never parted from its drafts, and no prompt overtakes it.
        budget = self.token_budget - self.width * count if count == len(decoding) else 0
        return Chosen(count, self._prompts(budget, preemptions))

    def step_of(self, chosen: Chosen) -> Step:
        pieces = [Piece(index, each.cached, tokens) for index, (each, tokens) in enumerate(chosen.prompts.items())]
        return Step(tuple(pieces), chosen.decoding, self.batch.mean_context(chosen.decoding))

    def steady_steps(self, count: int, most: int) -> int:
        """How often a step of `count` decodes alone repeats before a request ends or memory runs out."""
        steps = min(most, int(self.batch.fewest_left(count) / self.drafts.accepted))
        while steps > 1 and not self._hold(count, steps, take=False):
            steps //= 2
        return max(1, steps)

    def advance(self, chosen: Chosen, steps: int, end_ms: float) -> int:
        """Records that the steps have ended. Returns how many requests they finished."""
        if steps > 1:
            self._hold(chosen.decoding, steps)
        self.least_free_bytes = min(self.least_free_bytes, self.free_bytes)
        finished = self.batch.advance(chosen.decoding, steps) if chosen.decoding else []
        for request, tokens in chosen.prompts.items():
            request.cached += tokens
            if request.cached == request.tokens:
                request.first_token_ms = request.first_token_ms if request.generated else end_ms
                request.generated += 1
                self.prefilling.remove(request)
                (self.batch.add if request.generated < request.output_tokens else finished.append)(request)
        for request in finished:
            request.last_token_ms = end_ms
            self._release(request)
        return len(finished)

    def _prompts(self, budget: int, preemptions: int) -> dict[ServedRequest, int]:
        """Prompts that have begun go first. Waiting ones follow, unless there have been more than `preemptions`."""
        chosen: dict[ServedRequest, int] = {}
        while len(chosen) < len(self.prefilling) and budget:
            request = self.prefilling[len(chosen)]
            tokens = min(request.tokens - request.cached, budget)
            if self._grow(request, request.cached + tokens):
                chosen[request], budget = tokens, budget - tokens
            else:
                self._preempt()
        while self.waiting and budget and self.preemptions == preemptions and self.running < self.most_sequences:
            # A request is admitted only if its whole prompt would fit now.
            if self.bytes_for(self.waiting[0].tokens) > self.free_bytes:
                break
            self.prefilling.append(request := self.waiting.popleft())
            request.cached, tokens = self.prefix, min(request.tokens - self.prefix, budget)
            self._grow(request, request.cached + tokens)
            chosen[request], budget = tokens, budget - tokens
            self.most_running = max(self.most_running, self.running)
        return chosen

    def _grow(self, request: ServedRequest, tokens: int) -> bool:
        if (more := int(self.bytes_for(tokens)) - request.held_bytes) > self.free_bytes:
            return False
        self.free_bytes, request.held_bytes = self.free_bytes - more, request.held_bytes + more
        return True

    def _hold(self, count: int, steps: int, take: bool = True) -> bool:
        """Whether the caches that `count` decoding requests need for their next steps fit. If so, it can take them."""
        batch = self.batch
        sizes = self.bytes_for(batch.cached[:count] + (batch.gains(count, steps - 1) + self.width))
        more = int(np.add.reduce(sizes - batch.held_bytes[:count]))
        if (fits := more <= self.free_bytes) and take:
            self.free_bytes, batch.held_bytes[:count] = self.free_bytes - more, sizes
        return fits

    def _preempt(self) -> None:
        self._release(newest := self.prefilling.pop() if self.prefilling else self.batch.pop(self.running - 1))
        self.waiting.appendleft(newest)
        self.preemptions += 1

    def _release(self, request: ServedRequest) -> None:
        self.free_bytes, request.held_bytes = self.free_bytes + request.held_bytes, 0
