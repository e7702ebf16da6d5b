"""Runs a replica, or several that share experts. Each has its own scheduler, but they take their steps together."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from layersim.serving.batch import ServedRequest
from layersim.serving.scheduler import Chosen, Scheduler, Step

LONGEST_RUN = 256
"""The most decode steps that are priced as one, at their mean context."""


class Member:
    """One replica, or `copies` that get the same requests. It plans a run of like steps at a time.

    With `concurrency`, a request arrives whenever one ends. Without it, each arrives at its own `arrived_ms`.
    """

    def __init__(
        self, scheduler: Scheduler, requests: Sequence[ServedRequest], concurrency: int | None, copies: int = 1
    ) -> None:
        first = len(requests) if concurrency is None else concurrency
        self.scheduler, self.copies = scheduler, copies
        self.sent, self.unsent = deque(requests[:first]), deque(requests[first:])
        self.chosen = Chosen(0, {})
        self.step, self.tokens, self.done, self.left = Step((), 0, 0), 0, 0, 0

    @property
    def idle(self) -> bool:
        return not (self.scheduler.waiting or self.scheduler.running)

    @property
    def context(self) -> float:
        return self.step.context + self.done * self.scheduler.drafts.accepted

    def prepare(self, scheduled_ms: float, now_ms: float) -> None:
        """A request that has arrived cuts the run short."""
        scheduler = self.scheduler
        while self.sent and self.sent[0].arrived_ms <= scheduled_ms:
            if self.left:
                self._end_run(now_ms)
            scheduler.waiting.append(self.sent.popleft())
        if self.left or self.idle:
            return
        preemptions, self.chosen = scheduler.preemptions, scheduler.schedule()
        self.tokens = self.chosen.decoding * scheduler.width + sum(self.chosen.prompts.values())
        assert self.tokens, "a request does not fit in the caches"
        self.step, self.left = scheduler.step_of(self.chosen), 1
        expected = self.sent and self.sent[0].arrived_ms <= now_ms
        if not (self.step.prompts or expected) and scheduler.preemptions == preemptions:
            self.left = scheduler.steady_steps(self.chosen.decoding, LONGEST_RUN)

    def took(self, steps: int, end_ms: float) -> None:
        self.done, self.left = self.done + steps, self.left - steps
        if not self.left:
            self._end_run(end_ms)

    def _end_run(self, end_ms: float) -> None:
        for _ in range(min(self.scheduler.advance(self.chosen, self.done, end_ms), len(self.unsent))):
            self.unsent[0].arrived_ms = end_ms
            self.sent.append(self.unsent.popleft())
        self.done = self.left = 0


def serve(members: Sequence[Member], step_ms: Callable[[Step], float]) -> Iterator[Step]:
    """Yields the steps, and fills in the requests' times. Every request must fit in the caches alone.

    Each step is that of the replica with the most tokens, and the others wait for it. A step is scheduled while the one
    before it runs, so it sees only the requests that had arrived when that one began.
    """
    replicas, accepted = sum(each.copies for each in members), members[0].scheduler.drafts.accepted
    now_ms = scheduled_ms = 0.0
    while True:
        for member in members:
            member.prepare(scheduled_ms, now_ms)
        if not (active := [each for each in members if each.left]):
            if (next_ms := _next_arrival_ms(members)) == math.inf:
                return
            now_ms = scheduled_ms = max(now_ms, next_ms)
            continue
        lead, repeats, mean_tokens = active[0], active[0].left, None
        if len(members) > 1:
            lead, repeats = max(active, key=lambda each: (each.tokens, each.context)), min(each.left for each in active)
            mean_tokens = sum(each.copies * each.tokens for each in active) / replicas
        prompts, decoding, context = lead.step.prompts, lead.step.decoding, lead.context
        if repeats > 1 and (next_ms := _next_arrival_ms(members)) < math.inf:
            # Steps slow down as their contexts grow, and the run must still end before the next request arrives.
            last_ms = step_ms(Step(prompts, decoding, context + repeats * accepted, 1, mean_tokens))
            repeats = max(1, int(min(repeats, (next_ms - now_ms) / last_ms)))
        step = Step(prompts, decoding, context + (repeats - 1) / 2 * accepted, repeats, mean_tokens)
        ms = step_ms(step)
        scheduled_ms, now_ms = now_ms + (repeats - 1) * ms, now_ms + repeats * ms
        for member in active:
            member.took(repeats, now_ms)
        yield step


def _next_arrival_ms(members: Sequence[Member]) -> float:
    return min([each.sent[0].arrived_ms for each in members if each.sent], default=math.inf)
