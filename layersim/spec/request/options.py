"""The options of one step of one model, checked and in their plain form."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, Unpack

from layersim.spec.errors import LayersimError, unknown
from layersim.spec.io.counts import real_number, shown
from layersim.spec.models.blocks import ExpertsSpec, GdnSpec
from layersim.spec.models.catalog import Config, load_model
from layersim.spec.models.config import DTYPES
from layersim.spec.models.fp8_sizes import check_sizes
from layersim.spec.models.mixers import with_mixer, with_ssd_chunk
from layersim.spec.request.parallelism import Rank, parse_parallelism, shard
from layersim.spec.request.robot_call import with_robot_call
from layersim.spec.request.training import Training, parse_training
from layersim.spec.request.values import Values
from layersim.spec.request.workload import check_block_runs, parse_count, parse_seqlens, schedule

ModelSource = str | os.PathLike[str] | Config
DEFAULT_TIMEOUT_S = 600.0
MODES = ("prefill", "train")
MAX_HOST_US = 100_000


class Options(TypedDict, total=False):
    """The command line's options as keywords. None means the default."""

    tp: int | None
    ep: bool | None
    seqlens: str | int | Sequence[int] | None
    batch: int | None
    mode: str | None
    chunk: str | int | None
    dtype: str | None
    preset: str | os.PathLike[str] | None
    backends: Mapping[str, str] | None
    gpu: str | None
    device: str | None
    layers: str | int | None
    gates: str | None
    routing: str | None
    seed: int | None
    what_if: Mapping[str, str | float] | None
    inter_node_bandwidth: float | None
    trace: str | os.PathLike[str] | None
    timeout: float | None
    views: int | None
    steps: int | None
    mixer: str | None
    ssd_chunk: str | int | None
    checkpoint: bool | None
    accumulate: int | None
    optimizer_state: str | None
    dp: int | None
    fsdp: bool | None
    host_us: float | None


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
    what_if: Mapping[str, float | None]
    """How many times faster each op is assumed to be; None for as fast as its roofline."""
    inter_node_bytes_per_s: float | None
    trace: Path | None
    timeout_s: float
    host_us: float | None
    """None for the engine's default."""
    layers_given: bool
    training: Training | None = None
    real_ranks: bool = False
    """Whether all ranks run, so that no link table is needed."""

    @property
    def fastest(self) -> bool:
        return _lowered(self.preset) == "fastest"


def make_request(model: ModelSource, **options: Unpack[Options]) -> Request:
    if stray := [name for name in options if name not in Options.__annotations__]:
        raise unknown("option", stray[0], Options.__annotations__)
    given: dict = {name: value for name, value in options.items() if value is not None}
    mode = given["mode"] = check_mode_name(given.get("mode", "prefill"))
    config, given = with_robot_call(load_model(model, "dtype" in given), given)
    if "mixer" in given:
        config = with_mixer(config, given["mixer"])
    if "ssd_chunk" in given:
        config = with_ssd_chunk(config, parse_count(given["ssd_chunk"], "--ssd-chunk"))
    seqlens = parse_seqlens(given.get("seqlens", 8192), given.get("batch", 1))
    chunk = parse_count(given["chunk"], "--chunk") if "chunk" in given else None
    passes = len(schedule(seqlens, chunk))
    device = _word("--device", given["device"], ("cuda", "cpu")) if "device" in given else None
    if device and "gpu" in given:
        raise LayersimError("--gpu estimates and --device measures; give only one of them")
    bandwidth = given.get("inter_node_bandwidth")
    seed = given.get("seed", 0)
    if type(seed) is not int or not 0 <= seed < 2**63:
        raise LayersimError(f"--seed must be a whole number from 0, not {shown(seed)}")
    dtype = check_dtype_name(given.get("dtype", config.dtype))
    training = parse_training(mode, given, dtype, seqlens)
    rank = shard(config, parse_parallelism(given))
    check_sizes(config, rank, dtype)
    layers = _layers(config, given.get("layers", "period"))
    check_block_runs(config.name, passes * sum(map(len, layers)), "fewer --layers or a larger --chunk")
    return Request(
        config=config,
        rank=rank,
        layers=layers,
        seqlens=seqlens,
        chunk=chunk,
        mode=mode,
        dtype=dtype,
        preset=given.get("preset"),
        backends=_backends(given.get("backends", {})),
        gpu=_lowered(given["gpu"]) if "gpu" in given else None,
        device=device,
        values=Values(_lowered(given.get("gates", "init")), _lowered(given.get("routing", "random")), seed),
        what_if=parse_what_if(given.get("what_if", {})),
        inter_node_bytes_per_s=None if bandwidth is None else positive(bandwidth, "--inter-node-bandwidth") * 1e9,
        trace=Path(given["trace"]).expanduser().absolute() if "trace" in given else None,
        timeout_s=positive(given.get("timeout", DEFAULT_TIMEOUT_S), "--timeout"),
        host_us=parse_host_us(given["host_us"]) if "host_us" in given else None,
        layers_given="layers" in given,
        training=training,
    )


def positive(value: object, what: str) -> float:
    try:
        number = real_number(value)
    except ValueError as error:
        raise LayersimError(f"{what}: {error}") from None
    if not 0 < number < math.inf:
        raise LayersimError(f"{what} must be a number above 0, not {shown(value)}")
    return number


def parse_host_us(value: object) -> float:
    try:
        number = real_number(value)
    except ValueError as error:
        raise LayersimError(f"--host-us: {error}") from None
    if not 0 <= number <= MAX_HOST_US:
        raise LayersimError(f"--host-us must be from 0 to {MAX_HOST_US:,} microseconds, not {shown(value)}")
    return abs(number)


def require_effect(options: Mapping[str, Any], requests: Sequence[Request]) -> None:
    """Refuses an option that would change none of these steps."""
    if options.get("ep") and not any(request.rank.parallelism.ep for request in requests):
        raise LayersimError(
            "--ep spreads the experts over the tensor-parallel ranks, and --tp is 1; raise --tp or leave it out"
        )
    blocks = [spec for request in requests for spec in request.config.blocks.values()]
    for name, kind, what in (("gates", GdnSpec, "gated delta rule"), ("routing", ExpertsSpec, "experts")):
        asked = any(getattr(request.values, name) != getattr(Values(), name) for request in requests)
        if asked and not any(isinstance(spec, kind) for spec in blocks):
            raise LayersimError(
                f"--{name} would do nothing, because {requests[0].config.name} has no {what}; leave it out"
            )


def _lowered(value: object) -> str:
    return str(value).strip().lower()


def _word(what: str, value: object, choices: Sequence[str]) -> str:
    if _lowered(value) not in choices:
        raise unknown(what, str(value), choices)
    return _lowered(value)


def check_mode_name(value: object) -> str:
    return _word("--mode", value, MODES)


def check_dtype_name(value: object) -> str:
    return _word("--dtype", value, DTYPES)


def _backends(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(isinstance(x, str) for item in value.items() for x in item):
        raise LayersimError(f"backends maps ops to names, as {{'gdn': 'fla'}} does; {shown(value)} does not")
    return dict(value)


def parse_what_if(value: object) -> dict[str, float | None]:
    if not isinstance(value, Mapping):
        raise LayersimError(f"what_if maps ops to gains, as {{'gdn': '2.5x'}} does; {shown(value)} does not")
    gains: dict[str, float | None] = {}
    for op, gain in value.items():
        what, text = f"--what-if {op}", _lowered(gain).removesuffix("x").removesuffix("\N{MULTIPLICATION SIGN}")
        try:
            factor = None if text == "roofline" else real_number(text)
        except ValueError:
            raise LayersimError(f"{what}={gain}: write a speedup such as 2.5x, or roofline") from None
        if factor is not None and not 1 <= factor < math.inf:
            raise LayersimError(f"{what}={gain}: a speedup is a number from 1, such as 2.5x")
        gains[_lowered(op)] = factor
    return gains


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
