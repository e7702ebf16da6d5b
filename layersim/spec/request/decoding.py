"""The options of decoding: draft tokens, and the stream of requests that `--mode serve` runs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from layersim.spec.errors import LayersimError
from layersim.spec.io.counts import counted, shown
from layersim.spec.models.catalog import Config
from layersim.spec.models.config import ModelConfig
from layersim.spec.request.workload import parse_count

MAX_DRAFTS = 8
DRAFT_ACCEPTANCE = 0.7
"""Without `--accepted`, the chance that a draft is accepted if those before it were."""
MAX_RUNNING = 1024
"""The most sequences that vLLM runs at once."""
MAX_REQUESTS = 20_000
"""For each replica, as are the limits on prefill steps and output tokens."""
MAX_ALL_REQUESTS = 2_000_000
MAX_REQUEST_TOKENS = 2**20
MAX_PREFILL_STEPS = 200_000
MAX_OUTPUT_TOKENS = 2**27
DEFAULT_INPUT, DEFAULT_CONCURRENCY, DEFAULT_BUDGET, RATE_REQUESTS = 8192, 32, 8192, 500
DEFAULT_OUTPUT = "820-1228"
"""A range, as in live traffic. Answers of one length would end together, and all replicas would prefill at once."""
_STREAM_OPTIONS = ("input", "output", "concurrency", "rate", "requests")


@dataclass(frozen=True)
class Drafts:
    count: int = 0
    accepted: float = 1.0
    """The mean number of tokens that a step yields for each sequence."""
    assumed: bool = False
    """Whether `accepted` is the default, and not the user's figure."""

    def describe(self) -> list[str]:
        if not self.count:
            return []
        return [f"{counted(self.count, 'draft token')}, {self.accepted:.3g} tokens accepted in each step"]


@dataclass(frozen=True)
class Lengths:
    """Lengths are drawn uniformly from `least` to `most`."""

    least: int
    most: int

    @property
    def mean(self) -> float:
        return (self.least + self.most) / 2

    def __str__(self) -> str:
        return f"{self.least:,}" + (f"-{self.most:,}" if self.most > self.least else "")


@dataclass(frozen=True)
class Stream:
    """The requests of all replicas together."""

    input: Lengths
    output: Lengths
    requests: int
    token_budget: int
    concurrency: int | None = None
    """The requests that are kept in flight. It is None if they arrive at `rate` each second instead."""
    rate: float | None = None

    def describe_load(self) -> str:
        return f"{self.concurrency:,} at a time" if self.concurrency else f"{self.rate or 0:g} each second"

    def describe(self) -> str:
        requests = counted(self.requests, "request")
        return f"{requests} of {self.input} in and {self.output} out, {self.describe_load()}"


def parse_lengths(value: object, what: str) -> str | int:
    """Checks `1024` or `819-1024`, and returns it in its plain form."""
    found = lengths_of(value, what)
    return found.least if found.least == found.most else f"{found.least}-{found.most}"


def lengths_of(value: object, what: str) -> Lengths:
    ends = re.fullmatch(r"\s*([^-\N{EN DASH}\s][^-\N{EN DASH}]*)[-\N{EN DASH}]([^-]+)", str(value))
    least, most = (parse_count(end, what, most=MAX_REQUEST_TOKENS) for end in (ends.groups() if ends else [value] * 2))
    if least > most:
        raise LayersimError(f"{what} {shown(value)}: the range is reversed; write {most}-{least}")
    return Lengths(least, most)


def parse_drafts(given: Mapping[str, Any], config: Config) -> Drafts:
    count, accepted = given.get("draft", 0), given.get("accepted")
    if not count:
        if accepted not in (None, 1):
            raise LayersimError("--accepted counts the tokens of a step with drafts; add --draft")
        return Drafts()
    if given["mode"] not in ("decode", "serve"):
        raise LayersimError("--draft is for decoding; add --mode decode or --mode serve")
    if not (isinstance(config, ModelConfig) and config.mtp):
        raise LayersimError(
            f"--draft takes its tokens from the model's MTP layer, and {config.name} has none; leave it out, or set "
            "`mtp: true` in a model file"
        )
    if accepted is None:
        return Drafts(count, round(sum(DRAFT_ACCEPTANCE**n for n in range(count + 1)), 2), assumed=True)
    if not 1 <= accepted <= 1 + count:
        raise LayersimError(f"--accepted {accepted:g}: with --draft {count}, a step yields 1 to {1 + count} tokens")
    return Drafts(count, accepted)


def parse_stream(given: Mapping[str, Any], drafts: Drafts) -> Stream | None:
    """Checks the options against the mode. Returns None outside `--mode serve`."""
    if given["mode"] != "serve":
        if stray := [name for name in _STREAM_OPTIONS if name in given]:
            raise LayersimError(f"--{stray[0]} is for a stream of requests; add --mode serve")
        return None
    if "seqlens" in given or given.get("batch", 1) != 1:
        raise LayersimError("--seqlens and --batch size one step; with --mode serve, use --input and --concurrency")
    if "concurrency" in given and "rate" in given:
        raise LayersimError("--concurrency and --rate each set when requests arrive; give only one of them")
    replicas = given.get("dp", 1)
    most = min(MAX_REQUESTS * replicas, MAX_ALL_REQUESTS)
    for name in ("concurrency", "requests"):
        parse_count(given.get(name, 1), f"--{name}", most=most)
    concurrency = None if "rate" in given else given.get("concurrency", DEFAULT_CONCURRENCY)
    stream = Stream(
        lengths_of(given.get("input", DEFAULT_INPUT), "--input"),
        lengths_of(given.get("output", DEFAULT_OUTPUT), "--output"),
        given.get("requests", min(most, 10 * concurrency if concurrency else RATE_REQUESTS * replicas)),
        given.get("chunk", DEFAULT_BUDGET),
        concurrency,
        given.get("rate"),
    )
    _check_stream(stream, given.get("prefix", 0), drafts, replicas)
    return stream


def _check_stream(stream: Stream, prefix: int, drafts: Drafts, replicas: int) -> None:
    name, load = ("--concurrency", stream.concurrency) if stream.concurrency else ("--requests", stream.requests)
    if load < replicas:
        raise LayersimError(
            f"{name} {load} counts the requests of all replicas, so some of --dp {replicas} would get none; "
            f"give {name} {replicas} or more"
        )
    if stream.requests < (stream.concurrency or 0):
        raise LayersimError(
            f"--requests {stream.requests} cannot keep --concurrency {stream.concurrency} in flight; raise --requests"
        )
    if stream.token_budget <= drafts.count:
        raise LayersimError(f"--chunk {stream.token_budget} has no room for a token and its {drafts.count} drafts")
    if stream.requests * (stream.input.most - prefix) > MAX_PREFILL_STEPS * replicas * stream.token_budget:
        raise LayersimError(
            f"these prompts need more than the limit of {MAX_PREFILL_STEPS:,} steps of --chunk {stream.token_budget}; "
            "use fewer --requests or a larger --chunk"
        )
    if stream.requests * stream.output.most > MAX_OUTPUT_TOKENS * replicas:
        raise LayersimError(
            f"{stream.requests:,} requests of {stream.output} tokens are more than the limit of "
            f"{MAX_OUTPUT_TOKENS * replicas:,} output tokens; use fewer --requests"
        )
