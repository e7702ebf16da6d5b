"""The options of one step of one model, and the checked request that they make."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypedDict, Unpack

from layersim.spec.cards import platform_of
from layersim.spec.errors import LayersimError, inside, known_word, unknown
from layersim.spec.io.counts import real_number, shown
from layersim.spec.models.blocks import AttentionSpec, CombaSpec, DplrSpec, ExpertsSpec, GdnSpec, MlaSpec
from layersim.spec.models.catalog import Config, load_model
from layersim.spec.models.config import DTYPES
from layersim.spec.models.fp8_sizes import check_sizes
from layersim.spec.models.freezing import parse_freeze
from layersim.spec.models.mixers import MIXERS, with_mixer, with_ssd_chunk
from layersim.spec.models.precision import KV_DTYPES
from layersim.spec.models.robot import MAX_STEPS, MAX_VIEWS
from layersim.spec.request.decoding import (
    MAX_DRAFTS,
    Drafts,
    Stream,
    parse_drafts,
    parse_lengths,
    parse_stream,
)
from layersim.spec.request.exchanges import check_all2all, check_cp, with_exchange_defaults
from layersim.spec.request.kernels import Kernel, parse_backends
from layersim.spec.request.parallelism import ALL2ALL, Parallelism, Rank, shard
from layersim.spec.request.robot_call import with_robot_call
from layersim.spec.request.training import CHECKPOINT_POLICIES, STATE_BYTES, Training, parse_training
from layersim.spec.request.values import GATES, ROUTINGS, Values
from layersim.spec.request.what_if import Gains, parse_what_if
from layersim.spec.request.workload import (
    MAX_CONTEXT_TOKENS,
    MAX_TOKENS,
    check_block_runs,
    parse_count,
    parse_seqlens,
    schedule,
)

ModelSource = str | os.PathLike[str] | Config
DEFAULT_TIMEOUT_S = 600.0
MODES = ("prefill", "decode", "serve", "train")
MAX_HOST_US = 100_000
MIN_RATE, MAX_RATE = 0.001, 1_000_000


Parser = Callable[[Any, str], Any]
"""Takes an option's value and its name for error messages, and returns the value in its plain form."""


def positive(value: object, what: str) -> float:
    with inside(what):
        if not 0 < (number := real_number(value)) < math.inf:
            raise LayersimError(f"must be a number above 0, not {shown(value)}")
    return number


def parse_host_us(value: object, what: str = "--host-us") -> float:
    with inside(what):
        if not 0 <= (number := real_number(value)) <= MAX_HOST_US:
            raise LayersimError(f"must be from 0 to {MAX_HOST_US:,} microseconds, not {shown(value)}")
    return abs(number)


def parse_rate(value: object, what: str) -> float:
    if not MIN_RATE <= (rate := positive(value, what)) <= MAX_RATE:
        raise LayersimError(f"{what} must be from {MIN_RATE} to {MAX_RATE:,} requests each second, not {shown(value)}")
    return rate


def parse_switch(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise LayersimError(f"{what} must be true or false, not {shown(value)}")
    return value


def parse_gpu(value: object, what: str) -> str:
    """A card's name is lowered, and the path of a card's file keeps its case."""
    if isinstance(value, os.PathLike):
        return str(os.fspath(value))
    text = str(value).strip()
    return text if "/" in text or text.lower().endswith((".yaml", ".yml")) else text.lower()


def parse_path(value: object, what: str) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise LayersimError(f"{what} must be the path of a file, not {shown(value)}")
    return os.path.expanduser(value)


check_mode_name = partial(known_word, kind="--mode", choices=MODES)
check_dtype_name = partial(known_word, kind="--dtype", choices=DTYPES)


class Options(TypedDict, total=False):
    """The command line's options as keywords. None means the default.

    An annotation holds the option's `Parser`. Scenarios and calibration grids use the same parsers. An option
    without one is checked in `make_request`, mostly because its valid values depend on the model.
    """

    tp: int | None
    ep: Annotated[bool | None, parse_switch]
    seqlens: str | int | Sequence[int] | None
    batch: Annotated[int | None, parse_count]
    mode: Annotated[str | None, partial(known_word, choices=MODES)]
    chunk: Annotated[str | int | None, parse_count]
    dtype: Annotated[str | None, partial(known_word, choices=DTYPES)]
    preset: str | os.PathLike[str] | None
    backends: Mapping[str, Kernel] | None
    gpu: Annotated[str | os.PathLike[str] | None, parse_gpu]
    device: Annotated[str | None, partial(known_word, choices=("cuda", "cpu"))]
    layers: str | int | None
    gates: Annotated[str | None, partial(known_word, choices=GATES)]
    routing: Annotated[str | None, partial(known_word, choices=ROUTINGS)]
    seed: Annotated[int | None, partial(parse_count, least=0, most=2**63 - 1)]
    what_if: Mapping[str, str | float] | None
    timings: Annotated[str | os.PathLike[str] | None, parse_path]
    inter_node_bandwidth: Annotated[float | None, positive]
    trace: str | os.PathLike[str] | None
    timeout: Annotated[float | None, positive]
    views: Annotated[int | None, partial(parse_count, most=MAX_VIEWS)]
    steps: Annotated[int | None, partial(parse_count, most=MAX_STEPS)]
    mixer: Annotated[str | None, partial(known_word, choices=MIXERS)]
    ssd_chunk: Annotated[str | int | None, parse_count]
    checkpoint: Annotated[bool | None, parse_switch]
    checkpoint_policy: Annotated[str | None, partial(known_word, choices=CHECKPOINT_POLICIES)]
    accumulate: Annotated[int | None, parse_count]
    optimizer_state: Annotated[str | None, partial(known_word, choices=STATE_BYTES)]
    freeze: Annotated[str | Sequence[str] | None, parse_freeze]
    dp: Annotated[int | None, parse_count]
    pp: Annotated[int | None, parse_count]
    cp: Annotated[int | None, parse_count]
    expert_ranks: Annotated[int | None, parse_count]
    all2all: Annotated[str | None, partial(known_word, choices=ALL2ALL)]
    fsdp: Annotated[bool | None, parse_switch]
    host_us: Annotated[float | None, parse_host_us]
    prefix: Annotated[str | int | None, partial(parse_count, least=0)]
    kv_dtype: Annotated[str | None, partial(known_word, choices=KV_DTYPES)]
    draft: Annotated[int | None, partial(parse_count, least=0, most=MAX_DRAFTS)]
    accepted: Annotated[float | None, positive]
    input: Annotated[str | int | None, parse_lengths]
    output: Annotated[str | int | None, parse_lengths]
    concurrency: Annotated[int | None, parse_count]
    rate: Annotated[float | None, parse_rate]
    requests: Annotated[int | None, parse_count]


PARSERS: dict[str, Parser] = {
    name: hint.__metadata__[0] for name, hint in Options.__annotations__.items() if hasattr(hint, "__metadata__")
}


def parse_option(name: str, value: Any) -> Any:
    return PARSERS[name](value, f"--{name.replace('_', '-')}") if name in PARSERS and value is not None else value


@dataclass(frozen=True)
class Request:
    config: Config
    rank: Rank
    layers: tuple[tuple[str, ...], ...]
    """The layers to build."""
    seqlens: tuple[int, ...]
    chunk: int | None
    mode: str
    dtype: str
    preset: str | None
    backends: Mapping[str, str]
    gpu: str | None
    device: str | None
    values: Values
    what_if: Gains
    """What `--what-if` and `--timings` assume."""
    inter_node_bytes_per_s: float | None
    trace: Path | None
    timeout_s: float
    host_us: float | None
    """None means the engine's default."""
    layers_given: bool
    training: Training | None = None
    prefix: int = 0
    """The tokens of each sequence that are already cached."""
    kv_dtype: str = "bf16"
    drafts: Drafts = field(default_factory=Drafts)
    stream: Stream | None = None
    """Set with `--mode serve`. `seqlens` is then its longest prompt."""
    real_ranks: bool = False
    """Whether all ranks run, so that no link table is needed."""

    @property
    def linked(self) -> Parallelism:
        return self.rank.parallelism.linked(self.mode)

    @property
    def fastest(self) -> bool:
        return _lowered(self.preset) == "fastest"


def make_request(model: ModelSource, **options: Unpack[Options]) -> Request:
    if stray := [name for name in options if name not in Options.__annotations__]:
        raise unknown("option", stray[0], Options.__annotations__)
    given = {name: parse_option(name, value) for name, value in options.items() if value is not None}
    given.setdefault("mode", "prefill")
    config, given = with_robot_call(load_model(model, "dtype" in given), with_exchange_defaults(given))
    if "mixer" in given:
        config = with_mixer(config, given["mixer"])
    if "ssd_chunk" in given:
        config = with_ssd_chunk(config, given["ssd_chunk"])
    if "device" in given and "gpu" in given:
        raise LayersimError("--gpu estimates and --device measures; give only one of them")

    def given_fields(kind: type) -> dict[str, Any]:
        return {name: given[name] for name in kind.__annotations__ if name in given}

    drafts = parse_drafts(given, config)
    stream = parse_stream(given, drafts)
    most_tokens = MAX_CONTEXT_TOKENS if given["mode"] == "decode" else MAX_TOKENS
    seqlens = parse_seqlens(
        stream.input.most if stream else given.get("seqlens", 8192), given.get("batch", 1), most_tokens
    )
    _check_inference(given, config, stream.input.least if stream else min(seqlens))
    chunk = None if stream else given.get("chunk")
    passes = schedule(seqlens, chunk, given.get("prefix", 0))
    dtype, bandwidth = given.get("dtype", config.dtype), given.get("inter_node_bandwidth")
    training = parse_training(given, dtype, seqlens)
    values = Values(**given_fields(Values))
    rank = shard(config, Parallelism(**given_fields(Parallelism)))
    if rank.parallelism.expert_ranks > 1:
        rank = replace(rank, routing=values.routing)
        own = len(seqlens) * (1 + drafts.count) if given["mode"] == "decode" else sum(p.length for p in passes[0])
        check_all2all(config, rank.parallelism, given["mode"], dtype, stream.token_budget if stream else own)
    check_cp(given, config, seqlens)
    if not training:  # there, the matrices that FP8 does not suit stay in bf16
        check_sizes(config, rank, dtype)
    layers = _layers(config, given.get("layers", "period"))
    check_block_runs(config.name, len(passes) * sum(map(len, layers)), "fewer --layers or a larger --chunk")
    return Request(
        config=config,
        rank=rank,
        layers=layers,
        seqlens=seqlens,
        chunk=chunk,
        mode=given["mode"],
        dtype=dtype,
        preset=given.get("preset"),
        backends=parse_backends(given.get("backends", {})),
        gpu=given.get("gpu"),
        device=given.get("device"),
        values=values,
        what_if=parse_what_if(given.get("what_if", {}), given.get("timings")),
        inter_node_bytes_per_s=bandwidth and bandwidth * 1e9,
        trace=Path(given["trace"]).expanduser().absolute() if "trace" in given else None,
        timeout_s=given.get("timeout", DEFAULT_TIMEOUT_S),
        host_us=given.get("host_us"),
        layers_given="layers" in given,
        training=training,
        prefix=given.get("prefix", 0),
        kv_dtype=given.get("kv_dtype", "bf16" if training else config.default_kv_dtype(dtype)),
        drafts=drafts,
        stream=stream,
    )


def check_prefix(prefix: int, shortest: int) -> None:
    if prefix >= shortest:
        raise LayersimError(
            f"--prefix {prefix} leaves nothing to compute of {shortest:,} tokens; a length includes its prefix"
        )


def _check_inference(given: Mapping[str, Any], config: Config, shortest: int) -> None:
    mode, prefix = given["mode"], given.get("prefix", 0)
    if mode == "train" and (prefix or given.get("kv_dtype", "bf16") != "bf16"):
        raise LayersimError(f"{'--prefix' if prefix else '--kv-dtype'} is for inference; training keeps no KV cache")
    check_prefix(prefix, shortest)
    if mode == "decode" and "chunk" in given:
        raise LayersimError("--chunk is for prefill and serving; a decode step is one pass")
    lacking = [spec.type for spec in config.blocks.values() if isinstance(spec, CombaSpec | DplrSpec)]
    if mode in ("decode", "serve") and lacking:
        raise LayersimError(f"the recurrent kernel of {lacking[0]} is not modelled, so {config.name} cannot decode")


def require_effect(options: Mapping[str, Any], requests: Sequence[Request]) -> None:
    """Refuses an option that would change none of these steps."""
    if options.get("ep") and not any(request.rank.parallelism.whole_experts for request in requests):
        raise LayersimError(
            "--ep spreads the experts over the tensor-parallel ranks, and --tp is 1; raise --tp or leave it out"
        )
    node_gpus = min(platform_of(request.gpu or "").node_gpus for request in requests)
    if options.get("inter_node_bandwidth") and all(each.linked.gpus <= node_gpus for each in requests):
        apart = any(each.rank.parallelism.gpus > node_gpus for each in requests)
        raise LayersimError(
            f"--inter-node-bandwidth would do nothing, because up to {node_gpus} GPUs share one node"
            f"{', and replicas exchange nothing in inference' * apart}; leave it out"
        )
    blocks = [spec for request in requests for spec in request.config.blocks.values()]
    if any(each.kv_dtype != "bf16" for each in requests):
        if any(isinstance(spec, MlaSpec) for spec in blocks):
            raise LayersimError(
                f"--kv-dtype fp8 is not modelled for MLA, the attention of {requests[0].config.name}; leave it out"
            )
        if not any(isinstance(spec, AttentionSpec) for spec in blocks):
            raise LayersimError(f"--kv-dtype would do nothing, because {requests[0].config.name} has no attention")
    for name, kind, what in (("gates", GdnSpec, "gated delta rule"), ("routing", ExpertsSpec, "experts")):
        asked = any(getattr(request.values, name) != getattr(Values(), name) for request in requests)
        if asked and not any(isinstance(spec, kind) for spec in blocks):
            raise LayersimError(
                f"--{name} would do nothing, because {requests[0].config.name} has no {what}; leave it out"
            )


def _lowered(value: object) -> str:
    return str(value).strip().lower()


def _layers(config: Config, value: str | int) -> tuple[tuple[str, ...], ...]:
    if _lowered(value) == "period":
        return config.period()
    every = config.layer_list()
    if _lowered(value) == "all":
        return every
    fewest = max(every.index(layer) for layer in set(every)) + 1
    if not _lowered(value).isdecimal() or not fewest <= int(value) <= len(every):
        raise LayersimError(
            f"--layers {value} does not suit {config.name}; use period, all, or {fewest} to {len(every)}"
        )
    return every[: int(value)]
