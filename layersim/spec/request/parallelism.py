"""How a model is laid out over GPUs, and one rank's share of it."""

import math
from dataclasses import dataclass, replace

from layersim.spec.errors import LayersimError, listing
from layersim.spec.io.counts import shown
from layersim.spec.models.blocks import BlockSpec, DplrSpec, ExpertsSpec, SoftmaxSpec
from layersim.spec.models.config import ModelConfig
from layersim.spec.models.robot import VlaConfig

MAX_TP = 256
GATHERED, HIGH_THROUGHPUT, LOW_LATENCY, DEEPEP = ALL2ALL = (
    "allgather_reducescatter",
    "deepep_high_throughput",
    "deepep_low_latency",
    "deepep",
)
"""The first three are vLLM's names. `deepep` has low latency in decode and high throughput otherwise, as in SGLang."""


@dataclass(frozen=True)
class Parallelism:
    tp: int = 1
    ep: bool = False
    """Whether the `tp` ranks hold whole experts, and not a slice of each."""
    dp: int = 1
    """Replicas of the `tp` x `cp` ranks. In training they share gradients."""
    fsdp: bool = False
    """Whether weights, gradients and optimizer state are split over the ranks that would hold copies of them."""
    pp: int = 1
    """Pipeline stages. Ranks are placed by `tp` first, then by `cp` and `dp`, so the stages are the furthest apart."""
    cp: int = 1
    """The ranks that share each sequence's tokens. They hold the same weights."""
    expert_ranks: int = 1
    """How many consecutive ranks share one copy of the experts, and exchange tokens. It is 1 with `ep`."""
    all2all: str | None = None
    """How they exchange them. `shard` sets it whenever there is an exchange."""

    @property
    def stage_ranks(self) -> int:
        return self.tp * self.cp * self.dp

    @property
    def gpus(self) -> int:
        return self.stage_ranks * self.pp

    @property
    def whole_experts(self) -> bool:
        """Whether a rank holds some of the experts, and not a slice of each."""
        return self.ep or self.expert_ranks > 1

    @property
    def sequence_parallel(self) -> bool:
        """Whether each of the `tp` ranks takes a share of the tokens through the norms and the MoE blocks."""
        return self.tp > 1 and self.expert_ranks > 1

    @property
    def joined_replicas(self) -> int:
        """The replicas that share experts, and so take their steps together."""
        return math.lcm(self.expert_ranks, self.tp * self.cp) // (self.tp * self.cp)

    def all2all_in(self, decode: bool) -> str | None:
        """The exchange of a decode step, or of another."""
        return (LOW_LATENCY if decode else HIGH_THROUGHPUT) if self.all2all == DEEPEP else self.all2all

    def linked(self, mode: str) -> "Parallelism":
        """The part of the layout whose ranks exchange data in this mode."""
        return self if mode == "train" else replace(self, dp=self.joined_replicas)

    def copies(self, routed: bool = False) -> "Parallelism":
        """A plain layout whose `dp` ranks, `tp` apart, hold the same weights. `routed` asks for the experts'."""
        apart = self.expert_ranks if routed and self.expert_ranks > 1 else self.tp
        return Parallelism(apart, dp=self.stage_ranks // apart, fsdp=self.fsdp, pp=self.pp)

    @property
    def weight_shards(self) -> int:
        return self.cp * self.dp if self.fsdp else 1

    def describe(self) -> str:
        return ", ".join([self.describe_replica(), *self.describe_replicas()])

    def describe_replica(self) -> str:
        return ", ".join([f"TP {self.tp}{' with EP' * self.ep}", *self.describe_beyond_tp()])

    def describe_beyond_tp(self) -> list[str]:
        counts = {"CP": self.cp, "PP": self.pp, "EP": self.expert_ranks}
        parts = [f"{name} {count}" for name, count in counts.items() if count > 1]
        return [*parts, self.all2all] if self.all2all and self.all2all != GATHERED else parts

    def describe_replicas(self) -> list[str]:
        return [f"{'FSDP' if self.fsdp else 'DP'} {self.dp}"] if self.dp > 1 else ["FSDP"] * self.fsdp


ONE_GPU = Parallelism()


@dataclass(frozen=True)
class Rank:
    config: ModelConfig | VlaConfig
    """This rank's sizes."""
    parallelism: Parallelism
    index: int
    """Its place among the ranks of its stage."""
    routing: str = "random"
    """The experts' loads, which decide how many tokens the busiest of the expert ranks receives."""

    @property
    def tp_index(self) -> int:
        return self.index % self.parallelism.tp

    @property
    def cp_index(self) -> int:
        return self.index // self.parallelism.tp % self.parallelism.cp

    @property
    def subject(self) -> str:
        """Names the model and its TP. Ranks with the same subject compile the same kernels."""
        return f"{self.config.name} at TP {self.parallelism.tp}"

    def experts(self, spec: ExpertsSpec) -> range:
        """The routed experts that this rank holds."""
        ranks = self.parallelism.tp if self.parallelism.ep else self.parallelism.expert_ranks
        held, place = spec.experts // ranks, self.index % ranks
        return range(place * held, (place + 1) * held)


def shard(config: ModelConfig | VlaConfig, parallelism: Parallelism = ONE_GPU, index: int = 0) -> Rank:
    """Returns the rank `index` of a stage. `tp` is checked here, as the model limits it."""
    tp = parallelism.tp
    if parallelism.pp > 1 and (reason := _why_no_pipeline(config, parallelism)):
        raise LayersimError(f"--pp {parallelism.pp} {reason}")
    if parallelism.cp > 1 and (reason := _why_no_cp(config)):
        raise LayersimError(f"--cp {reason}")
    if parallelism.fsdp and parallelism.weight_shards == 1:
        raise LayersimError("--fsdp splits the weights over the replicas, and --dp is 1; give --dp 2 or more")
    if parallelism.whole_experts and not any(isinstance(spec, ExpertsSpec) for spec in config.blocks.values()):
        option = "--ep" if parallelism.ep else "--expert-ranks"
        raise LayersimError(f"{option} spreads experts over the ranks, but {config.name} has none; leave it out")
    if parallelism.all2all and parallelism.expert_ranks == 1:
        raise LayersimError("--all2all is how expert ranks exchange tokens; add --expert-ranks, or leave it out")
    if isinstance(config, VlaConfig):
        if type(tp) is not int or (tp, index) != (1, 0):
            raise LayersimError(f"--tp {shown(tp)}: {config.name} is a robot model, which runs on one GPU; use 1")
        return Rank(config, parallelism, 0)
    if obstacle := _why_not_split(config, parallelism):
        valid = [size for size in range(1, MAX_TP + 1) if not _why_not_split(config, replace(parallelism, tp=size))]
        raise LayersimError(f"--tp {shown(tp)} {obstacle}; use {listing(valid)}")
    if parallelism.expert_ranks > 1 and (plain := _with_exchange(config, parallelism)) != parallelism:
        return shard(config, plain, index)
    if index not in range(parallelism.stage_ranks):
        raise LayersimError(f"--tp {tp} has no rank {shown(index)}; use 0 to {parallelism.stage_ranks - 1}")
    split = {name: spec.split(tp, parallelism.ep) for name, spec in _split_by_tp(config, parallelism).items()}
    own = config.model_copy(update={"vocab": -(-config.vocab // tp), "blocks": config.blocks | split})
    return Rank(own, replace(parallelism, ep=parallelism.ep and tp > 1), index)


def valid_expert_ranks(config: ModelConfig | VlaConfig, parallelism: Parallelism) -> list[int]:
    """The counts above 1 that divide the experts and the ranks, and that hold whole TP groups or lie inside one."""
    counts = [spec.experts for spec in config.blocks.values() if isinstance(spec, ExpertsSpec)]
    most, tp = math.gcd(parallelism.stage_ranks, *counts) if counts else 1, parallelism.tp
    return [n for n in range(2, most + 1) if most % n == 0 and (n % tp == 0 or tp % n == 0)]


def _with_exchange(config: ModelConfig, layout: Parallelism) -> Parallelism:
    """Checks `expert_ranks`. The TP ranks all have the same tokens, so as in vLLM they alone need no exchange."""
    ranks = layout.expert_ranks
    if layout.ep and ranks != layout.tp:
        raise LayersimError("--ep and --expert-ranks each say which ranks share the experts; give only one of them")
    if ranks not in (valid := valid_expert_ranks(config, layout)):
        experts = math.gcd(*(spec.experts for spec in config.blocks.values() if isinstance(spec, ExpertsSpec)))
        if experts % ranks:
            fault = f"does not divide {config.name}'s {experts} experts"
        elif layout.stage_ranks % ranks:
            fault = f"does not divide the {layout.stage_ranks} of --tp x {'--cp x ' * (layout.cp > 1)}--dp"
        else:
            fault = f"neither divides nor is a multiple of --tp {layout.tp}"
        ways_out = [f"use {listing(valid)}"] if valid else []
        if experts % ranks == 0 and ranks % (layout.tp * layout.cp) == 0:
            ways_out.append(f"give --dp {ranks // (layout.tp * layout.cp)}")
        raise LayersimError(f"--expert-ranks {ranks} {fault}; {', or '.join(ways_out) or 'leave it out'}")
    if ranks == layout.tp and layout.all2all in (None, GATHERED):
        return replace(layout, ep=True, expert_ranks=1, all2all=None)
    return replace(layout, ep=False, all2all=layout.all2all or GATHERED)


def _why_no_cp(config: ModelConfig | VlaConfig) -> str | None:
    if isinstance(config, VlaConfig):
        return f"is not modelled for {config.name}, a robot model; leave it out"
    if any(isinstance(spec, DplrSpec) for spec in config.blocks.values()):
        return "is not modelled for DPLR and its token shift; use --tp"
    return None


def _why_no_pipeline(config: ModelConfig | VlaConfig, parallelism: Parallelism) -> str | None:
    if isinstance(config, VlaConfig):
        return f"is not modelled for {config.name}, a robot model; use --dp"
    if parallelism.pp > config.layers:
        return f"is more stages than {config.name} has layers; use at most {config.layers}"
    if config.tie_embeddings:
        return f"is not modelled for {config.name}, whose head shares the embedding's weights; use --tp or --dp"
    if any(isinstance(spec, DplrSpec) for spec in config.blocks.values()):
        return "is not modelled for DPLR, whose layers all read the first one's values; use --tp or --dp"
    return None


def _split_by_tp(config: ModelConfig, layout: Parallelism) -> dict[str, BlockSpec]:
    """With an exchange, the TP ranks split a MoE block's tokens, so each holds the whole shared expert."""
    whole = ExpertsSpec if layout.expert_ranks > 1 else ()
    return {name: spec for name, spec in config.blocks.items() if not isinstance(spec, whole)}


def _why_not_split(config: ModelConfig, layout: Parallelism) -> str | None:
    if type(tp := layout.tp) is not int or not 1 <= tp <= MAX_TP:
        return f"is not a whole number from 1 to {MAX_TP}"
    # Attention is checked first, because users already know that TP must divide its heads.
    specs = sorted(_split_by_tp(config, layout).values(), key=lambda spec: not isinstance(spec, SoftmaxSpec))
    return next(filter(None, (spec.why_not_split(config.name, tp, layout.ep) for spec in specs)), None)
