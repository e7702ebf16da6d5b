"""Warns when a stream asks for more than the server can hold, or can keep up with."""

from collections.abc import Iterator

from layersim.serving.pricing import Prices, most_decoding
from layersim.serving.scheduler import Step
from layersim.serving.setup import ServingSetup
from layersim.spec.request.decoding import MAX_RUNNING
from layersim.spec.request.workload import Piece
from layersim.spec.results.modes import Served

NEARLY_FULL = 0.9
STEADY_LATENCIES = 5
"""A stream settles if its requests arrive for at least this many times as long as one of them takes."""


def queue_warnings(served: Served, replicas: int = 1) -> Iterator[str]:
    asked, limit = served.stream.concurrency or 0, MAX_RUNNING * replicas
    at_limit = served.most_running >= limit
    if served.preemptions or (asked > max(served.most_running, served.max_concurrency) and not at_limit):
        yield (
            f"the caches hold {served.max_concurrency:,} of the longest requests, so the others queue; there were "
            f"{served.preemptions:,} preemptions"
        )
    if at_limit and asked > limit:
        yield f"the engine runs at most {limit:,} requests at once, so the others queue"


def overload_warnings(setup: ServingSetup, prices: Prices, served: Served) -> Iterator[str]:
    """A short stream can end before its queue has grown, so the rate is held against what the server could sustain."""
    stream = served.stream
    if not stream.rate:
        return
    most = _most_requests_per_s(setup, prices, served)
    latency_s = (served.ttft_ms + (served.tpot_ms or 0) * (stream.output.mean - 1)) / 1e3
    if stream.rate > most:
        yield (
            f"the server does not keep up with --rate {stream.rate:g}: it can finish about {most:.3g} requests each "
            "second, so TTFT grows with the number of --requests"
        )
    elif stream.rate > NEARLY_FULL * most or STEADY_LATENCIES * latency_s * stream.rate > stream.requests:
        yield (
            f"{stream.requests:,} requests are too few for the load to settle at --rate {stream.rate:g}, so TTFT "
            f"and TPOT may be low; raise --requests. The server can finish about {most:.3g} requests each second"
        )


def _most_requests_per_s(setup: ServingSetup, prices: Prices, served: Served) -> float:
    """The rate of a saturated server: it runs its largest batch, and prefills one prompt for each request that ends."""
    stream, prefix, width = served.stream, setup.request.prefix, 1 + served.drafts.count
    prompt, steps = stream.input.mean - prefix, (stream.output.mean - 1) / served.drafts.accepted
    context = stream.input.mean + stream.output.mean / 2
    fitting = served.max_concurrency * setup.longest_bytes / max(1, setup.pages.sequence_bytes(round(context)))
    replicas = setup.request.rank.parallelism.dp
    batch = min(most_decoding(setup.request), stream.requests / replicas, max(1, fitting / replicas))
    # The requests that end in each step, which the batch or the token budget limits.
    ending = min(batch / (steps + 1), stream.token_budget / (prompt + steps * width))
    decoding, tokens = round(ending * steps), min(stream.token_budget, round(max(1, ending) * prompt))
    whole = min(tokens, round(prompt))
    pieces = (Piece(0, prefix + (round(prompt) - whole) // 2, whole),) * round(tokens / whole)
    mixed = min(1.0, ending * prompt / tokens)
    # Replicas that share experts wait whenever any of them prefills.
    own, mixed = mixed, 1 - (1 - mixed) ** setup.request.rank.parallelism.joined_replicas
    beside, alone = (decoding, 1 - mixed) if setup.engine.mixed_steps else (0, 1.0)
    ms = mixed * prices.step_ms(Step(pieces, beside, context, mean_tokens=beside * width + tokens * own / mixed))
    ms += alone * prices.step_ms(Step((), decoding, context)) if decoding and alone else 0
    return 1e3 * replicas * ending / ms
