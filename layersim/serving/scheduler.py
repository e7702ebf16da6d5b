"""vLLM's scheduler: continuous batching, chunked prefill, and a KV capacity with queueing and preemption."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from layersim.spec.errors import LayersimError
from layersim.spec.request.workload import Piece

Step = tuple[Piece, ...]
"""The tokens that each sequence adds in one step, and those that it already has in the cache."""


@dataclass(eq=False)
class ServedRequest:
    prompt_tokens: int
    output_tokens: int
    arrived_ms: float = 0.0
    first_token_ms: float = 0.0
    last_token_ms: float = 0.0
    generated: int = 0
    cached: int = 0
    """Its tokens in the KV cache. Preemption drops them, and they are then computed again."""

    @property
    def uncached(self) -> int:
        return self.prompt_tokens + self.generated - self.cached


@dataclass
class Scheduler:
    token_budget: int
    most_sequences: int
    blocks: int
    blocks_for: Callable[[int], int]
    """The cache blocks that a sequence with this many tokens holds, including those of its recurrent states."""
    waiting: deque[ServedRequest] = field(default_factory=deque)
    running: list[ServedRequest] = field(default_factory=list)

    def require_room(self, request: ServedRequest) -> None:
        """The last token is never fed back, so it takes no room."""
        tokens = request.prompt_tokens + request.output_tokens - 1
        if (needed := self.blocks_for(tokens)) > self.blocks:
            raise LayersimError(
                f"a request of {tokens:,} tokens needs {needed:,} blocks of the KV cache, which has {self.blocks:,}"
            )

    def schedule(self) -> dict[ServedRequest, int]:
        """Chooses each request's tokens for the next step. Running requests go first, and the newest are preempted."""
        chosen: dict[ServedRequest, int] = {}
        budget, preempted = self.token_budget, False
        free = self.blocks - sum(self.blocks_for(request.cached) for request in self.running)
        while len(chosen) < len(self.running) and budget:
            request = self.running[len(chosen)]
            tokens = min(request.uncached, budget)
            if (more := self.blocks_for(request.cached + tokens) - self.blocks_for(request.cached)) <= free:
                chosen[request], budget, free = tokens, budget - tokens, free - more
                continue
            newest, preempted = self.running.pop(), True
            free, newest.cached = free + self.blocks_for(newest.cached), 0
            self.waiting.appendleft(newest)
        while self.waiting and budget and not preempted and len(self.running) < self.most_sequences:
            tokens = min(self.waiting[0].uncached, budget)
            if (more := self.blocks_for(tokens)) > free:
                break
            self.running.append(request := self.waiting.popleft())
            chosen[request], budget, free = tokens, budget - tokens, free - more
        return chosen

    def advance(self, chosen: dict[ServedRequest, int], end_ms: float) -> int:
        """Records that the step has ended. Returns how many requests it finished."""
        for request, tokens in chosen.items():
            request.cached += tokens
            if not request.uncached:
                request.first_token_ms = request.first_token_ms if request.generated else end_ms
                request.generated, request.last_token_ms = request.generated + 1, end_ms
        before = len(self.running)
        self.running = [request for request in self.running if request.generated < request.output_tokens]
        return before - len(self.running)


def serve(
    scheduler: Scheduler, requests: Sequence[ServedRequest], step_ms: Callable[[Step], float], concurrency: int | None
) -> Iterator[Step]:
    """Yields the steps, and fills in the requests' times.

    With `concurrency`, a request arrives whenever one ends. Without it, each arrives at its own `arrived_ms`. A step is
    scheduled while the one before it runs, so it sees only the requests that had arrived when that one began.
    """
    for request in requests:
        scheduler.require_room(request)
    first = len(requests) if concurrency is None else concurrency
    sent, unsent = deque(requests[:first]), deque(requests[first:])
    now_ms = scheduled_ms = 0.0
    while sent or scheduler.waiting or scheduler.running:
        if not (scheduler.waiting or scheduler.running) and sent[0].arrived_ms > scheduled_ms:
            now_ms = scheduled_ms = max(now_ms, sent[0].arrived_ms)
        while sent and sent[0].arrived_ms <= scheduled_ms:
            scheduler.waiting.append(sent.popleft())
        chosen = scheduler.schedule()
        step = tuple(_pieces(chosen.items()))
        scheduled_ms, now_ms = now_ms, now_ms + (step_ms(step) if step else 0)
        for _ in range(min(scheduler.advance(chosen, now_ms), len(unsent))):
            unsent[0].arrived_ms = now_ms
            sent.append(unsent.popleft())
        if step:
            yield step


def _pieces(chosen: Iterable[tuple[ServedRequest, int]]) -> Iterator[Piece]:
    return (Piece(index, request.cached, tokens) for index, (request, tokens) in enumerate(chosen))
