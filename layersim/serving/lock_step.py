"""Runs replicas that share experts. Each has its own scheduler, but none can take a step without the others."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from layersim.serving.scheduler import LONGEST_RUN, Scheduler, ServedRequest, Step, step_of


class Member:
    """One replica, or several that get the same requests. It plans a run of like steps, as a lone replica does."""

    def __init__(
        self, scheduler: Scheduler, requests: Sequence[ServedRequest], concurrency: int | None, copies: int
    ) -> None:
        first = len(requests) if concurrency is None else concurrency
        self.scheduler, self.copies = scheduler, copies
        self.sent, self.unsent = deque(requests[:first]), deque(requests[first:])
        self.chosen: dict[ServedRequest, int] = {}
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
        assert self.chosen, "a request does not fit in the caches"
        self.step, self.tokens, self.left = step_of(self.chosen), sum(self.chosen.values()), 1
        expected = self.sent and self.sent[0].arrived_ms <= now_ms
        if not (self.step.prompts or expected) and scheduler.preemptions == preemptions:
            self.left = scheduler.steady_steps(self.chosen, LONGEST_RUN)

    def took(self, steps: int, end_ms: float) -> None:
        self.done, self.left = self.done + steps, self.left - steps
        if not self.left:
            self._end_run(end_ms)

    def _end_run(self, end_ms: float) -> None:
        for _ in range(min(self.scheduler.advance(self.chosen, self.done, end_ms), len(self.unsent))):
            self.unsent[0].arrived_ms = end_ms
            self.sent.append(self.unsent.popleft())
        self.done = self.left = 0


def serve_together(members: Sequence[Member], step_ms: Callable[[Step], float]) -> Iterator[Step]:
    """As `serve`. Each step is that of the replica with the most tokens, and the others wait for it."""
    replicas, accepted = sum(each.copies for each in members), members[0].scheduler.drafts.accepted
    now_ms = scheduled_ms = 0.0
    while any(each.sent or not each.idle for each in members):
        if all(each.idle for each in members) and (first_ms := min(_arrivals_ms(members))) > scheduled_ms:
            now_ms = scheduled_ms = max(now_ms, first_ms)
        for member in members:
            member.prepare(scheduled_ms, now_ms)
        active = [each for each in members if each.left]
        lead = max(active, key=lambda each: (each.tokens, each.context))
        mean_tokens = sum(each.copies * each.tokens for each in active) / replicas
        step = lead.step._replace(context=lead.context, mean_tokens=mean_tokens)
        repeats = min(each.left for each in active)
        if repeats > 1 and (next_ms := min(_arrivals_ms(members), default=None)) is not None:
            last_ms = step_ms(step._replace(context=step.context + repeats * accepted))
            repeats = max(1, min(repeats, int((next_ms - now_ms) / last_ms)))
        step = step._replace(context=step.context + (repeats - 1) / 2 * accepted, repeats=repeats)
        ms = step_ms(step)
        scheduled_ms, now_ms = now_ms + (repeats - 1) * ms, now_ms + repeats * ms
        for member in active:
            member.took(repeats, now_ms)
        yield step


def _arrivals_ms(members: Sequence[Member]) -> Iterator[float]:
    return (each.sent[0].arrived_ms for each in members if each.sent)
