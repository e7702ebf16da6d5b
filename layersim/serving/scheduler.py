"""Continuous batching as in vLLM, with chunked prefill, and a KV capacity with queueing and preemption."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from layersim.spec.request.decoding import Drafts
from layersim.spec.request.workload import Piece

LONGEST_RUN = 256
"""The most decode steps that are priced as one, at their mean context."""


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


@dataclass(eq=False, slots=True)
class ServedRequest:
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
    decodes: bool = False


@dataclass
class Scheduler:
    token_budget: int
    most_sequences: int
    free_bytes: int
    bytes_for: Callable[[int], int]
    """The caches that a sequence with this many tokens holds, including its recurrent states."""
    drafts: Drafts = field(default_factory=Drafts)
    prefix: int = 0
    """The tokens of each prompt that are found in the prefix cache."""
    mixed_steps: bool = True
    """Without them, as in SGLang, prompts get steps of their own while the decoding requests wait."""
    waiting: deque[ServedRequest] = field(default_factory=deque)
    running: list[ServedRequest] = field(default_factory=list)
    """The oldest first. Prompts end in that order, so the requests that decode come before the others."""
    preemptions: int = 0
    most_running: int = 0
    least_free_bytes: float = math.inf

    def schedule(self) -> dict[ServedRequest, int]:
        """Chooses each request's tokens for the next step. Running requests go first, and the newest are preempted."""
        decoding, width = bisect_left(self.running, True, key=lambda each: not each.decodes), 1 + self.drafts.count
        if not self.mixed_steps and (prompts := self._fill({}, decoding, self.token_budget)):
            return prompts
        # Usually the caches have room for all decodes, which are then taken at once.
        batch = self.running[: min(decoding, self.token_budget // width)]
        if not self._hold(batch, [self.bytes_for(each.cached + width) for each in batch]):
            batch = []
        return self._fill(dict.fromkeys(batch, width), 0, self.token_budget - width * len(batch))

    def _fill(self, chosen: dict[ServedRequest, int], skipped: int, budget: int) -> dict[ServedRequest, int]:
        """Adds the running requests that follow those `skipped` and `chosen`, and then waiting ones."""
        preemptions, width = self.preemptions, 1 + self.drafts.count
        while skipped + len(chosen) < len(self.running) and budget:
            request = self.running[skipped + len(chosen)]
            tokens = width if request.decodes else min(_tokens(request) - request.cached, budget)
            if tokens > budget:  # a token is never parted from its drafts
                budget = 0
            elif self._grow(request, request.cached + tokens):
                chosen[request], budget = tokens, budget - tokens
            else:
                self._release(newest := self.running.pop())
                self.waiting.appendleft(newest)
                self.preemptions += 1
        while self.waiting and budget and self.preemptions == preemptions and len(self.running) < self.most_sequences:
            # A request is admitted only if its whole prompt would fit now.
            if self.bytes_for(_tokens(self.waiting[0])) > self.free_bytes:
                break
            self.running.append(request := self.waiting.popleft())
            request.cached, tokens = self.prefix, min(_tokens(request) - self.prefix, budget)
            self._grow(request, request.cached + tokens)
            chosen[request], budget = tokens, budget - tokens
        self.most_running = max(self.most_running, len(self.running))
        return chosen

    def steady_steps(self, chosen: dict[ServedRequest, int], most: int) -> int:
        """How often a step of decodes alone repeats before a request ends or memory runs out. Takes that memory."""
        accepted, width = self.drafts.accepted, 1 + self.drafts.count
        steps = min(most, int(min(request.output_tokens - request.generated for request in chosen) / accepted))
        while steps > 1:
            needed = [self.bytes_for(each.cached + self._gain(each, steps - 1) + width) for each in chosen]
            if self._hold(chosen, needed):
                return steps
            steps //= 2
        return 1

    def advance(self, chosen: dict[ServedRequest, int], steps: int, end_ms: float) -> int:
        """Records that the steps have ended. Returns how many requests they finished."""
        self.least_free_bytes, finished = min(self.least_free_bytes, self.free_bytes), 0
        drafted = self.drafts.accepted > 1
        for request, tokens in chosen.items():
            if request.decodes:
                tokens = self._gain(request, steps) if drafted else steps
                request.generated += tokens
                request.decode_steps += steps
            elif request.cached + tokens == _tokens(request):
                request.first_token_ms = request.first_token_ms if request.generated else end_ms
                request.generated, request.decodes = request.generated + 1, True
            request.cached += tokens
            if request.generated >= request.output_tokens:
                request.generated, request.last_token_ms, finished = request.output_tokens, end_ms, finished + 1
                self._release(request)
        if finished:
            self.running = [request for request in self.running if request.generated < request.output_tokens]
        return finished

    def _gain(self, request: ServedRequest, steps: int) -> int:
        """The tokens that its next steps yield. Each yields a whole number, and their mean is `accepted`."""
        accepted, done = self.drafts.accepted, request.decode_steps
        return int((done + steps) * accepted) - int(done * accepted)

    def _grow(self, request: ServedRequest, tokens: int) -> bool:
        if (more := self.bytes_for(tokens) - request.held_bytes) > self.free_bytes:
            return False
        self.free_bytes, request.held_bytes = self.free_bytes - more, request.held_bytes + more
        return True

    def _hold(self, requests: Collection[ServedRequest], sizes: list[int]) -> bool:
        """Gives all the requests caches of these sizes, or changes nothing if they do not fit."""
        if (more := sum(sizes) - sum([each.held_bytes for each in requests])) > self.free_bytes:
            return False
        self.free_bytes -= more
        for request, size in zip(requests, sizes, strict=True):
            request.held_bytes = size
        return True

    def _release(self, request: ServedRequest) -> None:
        self.free_bytes, request.held_bytes, request.decodes = self.free_bytes + request.held_bytes, 0, False


def _tokens(request: ServedRequest) -> int:
    return request.prompt_tokens + request.generated


def serve(
    scheduler: Scheduler, requests: Sequence[ServedRequest], step_ms: Callable[[Step], float], concurrency: int | None
) -> Iterator[Step]:
    """Yields the steps, and fills in the requests' times. Every request must fit in the caches alone.

    With `concurrency`, a request arrives whenever one ends. Without it, each arrives at its own `arrived_ms`. A step is
    scheduled while the one before it runs, so it sees only the requests that had arrived when that one began.
    """
    first = len(requests) if concurrency is None else concurrency
    sent, unsent = deque(requests[:first]), deque(requests[first:])
    now_ms = scheduled_ms = 0.0
    while sent or scheduler.waiting or scheduler.running:
        if not (scheduler.waiting or scheduler.running) and sent[0].arrived_ms > scheduled_ms:
            now_ms = scheduled_ms = max(now_ms, sent[0].arrived_ms)
        while sent and sent[0].arrived_ms <= scheduled_ms:
            scheduler.waiting.append(sent.popleft())
        preemptions, chosen = scheduler.preemptions, scheduler.schedule()
        assert chosen, "a request does not fit in the caches"
        step = step_of(chosen)
        ms = step_ms(step)
        if not step.prompts and scheduler.preemptions == preemptions:
            most = min(LONGEST_RUN, int((sent[0].arrived_ms - now_ms) / ms)) if sent else LONGEST_RUN
            if sent and most > 1:
                # Steps slow down as their contexts grow, and the run must still end before the next request arrives.
                last_ms = step_ms(step._replace(context=step.context + most * scheduler.drafts.accepted))
                most = min(most, int((sent[0].arrived_ms - now_ms) / last_ms))
            if (repeats := scheduler.steady_steps(chosen, most)) > 1:
                step = Step((), step.decoding, step.context + (repeats - 1) / 2 * scheduler.drafts.accepted, repeats)
                ms = step_ms(step)
        scheduled_ms, now_ms = now_ms + (step.repeats - 1) * ms, now_ms + step.repeats * ms
        for _ in range(min(scheduler.advance(chosen, step.repeats, now_ms), len(unsent))):
            unsent[0].arrived_ms = now_ms
            sent.append(unsent.popleft())
        yield step


def step_of(chosen: dict[ServedRequest, int]) -> Step:
    contexts = [request.cached + 1 for request in chosen if request.decodes]
    prompts = [(request.cached, tokens) for request, tokens in chosen.items() if not request.decodes]
    pieces = tuple(Piece(index, *prompt) for index, prompt in enumerate(prompts))
    return Step(pieces, len(contexts), sum(contexts) / max(1, len(contexts)))
