"""Tensor and expert parallelism, as a function from a model's config to one rank's."""

from dataclasses import dataclass

from layersim.spec.errors import LayersimError, listing
from layersim.spec.io.counts import shown
from layersim.spec.models.config import (
    AttentionSpec,
    BlockSpec,
    DeltaSpec,
    DplrSpec,
    ExpertsSpec,
    MlpSpec,
    ModelConfig,
    Relu2MlpSpec,
    SsdSpec,
)
from layersim.spec.models.robot import VlaConfig

MAX_TP = 256


class SplitSsdSpec(SsdSpec):
    """A rank's heads of a single group. Every rank computes its B and C, and its norm needs an all-reduce."""

    group_ranks: int


@dataclass(frozen=True)
class Rank:
    config: ModelConfig | VlaConfig
    """This rank's sizes. `ExpertsSpec.experts` stays the total, since every rank holds the whole router."""
    tp: int
    ep: bool
    index: int

    def experts(self, spec: ExpertsSpec) -> range:
        """The routed experts that this rank holds."""
        if not self.ep:
            return range(spec.experts)
        held = spec.experts // self.tp
        return range(self.index * held, (self.index + 1) * held)


def shard(config: ModelConfig | VlaConfig, tp: int = 1, ep: bool = False, index: int = 0) -> Rank:
    """Rank `index` of `tp`. With `ep` the ranks hold whole experts, not a slice of each."""
    if ep and not any(isinstance(spec, ExpertsSpec) for spec in config.blocks.values()):
        raise LayersimError(f"--ep spreads experts over the ranks, but {config.name} has none; leave it out")
    if isinstance(config, VlaConfig):
        if type(tp) is not int or (tp, index) != (1, 0):
            raise LayersimError(f"--tp {shown(tp)}: {config.name} is a robot model, which runs on one GPU; use 1")
        return Rank(config, 1, False, 0)
    if obstacle := _obstacle(config, tp, ep):
        valid = [size for size in range(1, MAX_TP + 1) if not _obstacle(config, size, ep)]
        raise LayersimError(f"--tp {shown(tp)} {obstacle}; use {listing(valid)}")
    if index not in range(tp):
        raise LayersimError(f"--tp {tp} has no rank {shown(index)}; use 0 to {tp - 1}")
    blocks = {name: _slice(spec, tp, ep) for name, spec in config.blocks.items()}
    return Rank(config.model_copy(update={"vocab": -(-config.vocab // tp), "blocks": blocks}), tp, ep and tp > 1, index)


def _obstacle(config: ModelConfig, tp: int, ep: bool) -> str | None:
    if type(tp) is not int or not 1 <= tp <= MAX_TP:
        return f"is not a whole number from 1 to {MAX_TP}"
    # Attention goes first, since its heads are the rule that people know.
    specs = sorted(config.blocks.values(), key=lambda spec: not isinstance(spec, AttentionSpec))
    for spec in specs:
        for field, what in _divided(spec, ep).items():
            if (size := getattr(spec, field)) % tp:
                return f"does not divide {config.name}'s {what.format(size)}"
        if isinstance(spec, AttentionSpec) and spec.kv_heads % tp and tp % spec.kv_heads:
            return f"neither divides nor is a multiple of {config.name}'s {spec.kv_heads} KV heads"
        if isinstance(spec, SsdSpec) and spec.groups > 1 and spec.groups % tp:
            return f"does not divide {config.name}'s {spec.groups} SSD groups"
        if isinstance(spec, ExpertsSpec) and ep and spec.experts % tp:
            return f"does not divide {config.name}'s {spec.experts} experts"
    return None


def _divided(spec: BlockSpec, ep: bool) -> dict[str, str]:
    """The fields that are split evenly over the ranks, each with its wording in an error."""
    match spec:
        case AttentionSpec():
            return {"heads": "{} attention heads"}
        case DeltaSpec():
            return {f"{kind}_heads": f"{{}} {spec.type.upper()} {kind} heads" for kind in ("key", "value")}
        case DplrSpec() | SsdSpec():
            return {"heads": f"{{}} {spec.type.upper()} heads"}
        case MlpSpec() | Relu2MlpSpec():
            return {"width": "MLP width of {}"}
        case ExpertsSpec():
            routed = {} if ep else {"width": "expert width of {}"}
            return routed | {"shared_width": "shared expert width of {}"}


def _slice(spec: BlockSpec, tp: int, ep: bool) -> BlockSpec:
    sizes = {field: getattr(spec, field) // tp for field in _divided(spec, ep)}
    if isinstance(spec, AttentionSpec):
        # With more ranks than KV heads, each rank holds a copy of the one that its query heads read.
        sizes["kv_heads"] = max(1, spec.kv_heads // tp)
    if isinstance(spec, SsdSpec):
        if spec.groups < tp:
            return SplitSsdSpec(**spec.model_dump() | sizes, group_ranks=tp)
        sizes["groups"] = spec.groups // tp
    return spec.model_copy(update=sizes)
