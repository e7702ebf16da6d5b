"""A model as data: named blocks, and a pattern of layers over them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from layersim.spec.errors import listing, unknown
from layersim.spec.io.counts import shown
from layersim.spec.io.fields import (
    Count,
    Factor,
    Name,
    Real,
    Size,
    SmallSize,
    Spec,
    Text,
    lower_case,
    lower_case_keys,
    tagged,
)

DTYPES = ("bf16", "fp8", "fp8-row", "fp8-tensor")
RESERVED_BLOCKS = ("embedding", "head")
SSD_CHUNKS = (16, 32, 64, 128, 256, 512, 1024)
MIN_PERIOD = 4
MAX_PERIOD = 8

Layer = tuple[str, ...]


def _block_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,31}", name):
        raise ValueError("a block name is a letter, then up to 31 letters, digits or underscores")
    if name in RESERVED_BLOCKS:
        raise ValueError(f"every model has a block named {name}; choose another name")
    return name


def _layer(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError(f"a layer is a list of block names, such as [attention, mlp], not {shown(value)}")
    return value


def _dtype(name: str) -> str:
    if name not in DTYPES:
        raise ValueError(str(unknown("dtype", name, DTYPES)))
    return name


ConvWidth = Annotated[Count, Field(ge=2, le=64)]
Positions = Annotated[Count, Field(gt=0, le=2**30)]
Dtype = Annotated[Name, AfterValidator(_dtype)]
StateDtype = Annotated[Literal["fp32", "bf16"], BeforeValidator(lower_case)]
BlockName = Annotated[str, AfterValidator(_block_name)]
Pattern = Annotated[
    tuple[Annotated[tuple[Name, ...], Field(min_length=1, max_length=16), BeforeValidator(_layer)], ...],
    Field(min_length=1),
]
"""Each layer's block names. The pattern repeats until there are `layers` layers."""


class DeltaSpec(Spec):
    """A delta rule mixer behind a short convolution."""

    type: str
    key_heads: SmallSize
    value_heads: SmallSize
    key_dim: SmallSize = 128
    value_dim: SmallSize = 128
    conv_width: ConvWidth = 4

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.value_heads % self.key_heads:
            raise ValueError(f"value_heads {self.value_heads} is no multiple of key_heads {self.key_heads}")
        return self


class GdnSpec(DeltaSpec):
    """The gated delta rule."""

    type: Literal["gdn"] = "gdn"
    state_dtype: StateDtype = "fp32"


class KdaSpec(DeltaSpec):
    """Kimi delta attention, whose decay is for each key channel."""

    type: Literal["kda"] = "kda"


class CombaSpec(DeltaSpec):
    """Comba, with its output correction and output gate."""

    type: Literal["comba"] = "comba"


class DplrSpec(Spec):
    """RWKV-7's mixer, a delta rule with a diagonal plus low-rank transition."""

    type: Literal["dplr"] = "dplr"
    heads: SmallSize
    key_dim: SmallSize = 64
    value_dim: SmallSize = 64


class SsdSpec(Spec):
    """Mamba2's mixer. The heads of a group share B and C, and are normed together."""

    type: Literal["ssd"] = "ssd"
    heads: SmallSize
    head_dim: SmallSize = 64
    groups: SmallSize = 1
    state_dim: SmallSize = 128
    conv_width: ConvWidth = 4
    chunk_size: Count = 256
    state_dtype: StateDtype = "fp32"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.heads % self.groups:
            raise ValueError(f"heads {self.heads} is no multiple of groups {self.groups}")
        if self.chunk_size not in SSD_CHUNKS:
            raise ValueError(
                f"chunk_size {self.chunk_size} is not one that the kernels take; use {listing(SSD_CHUNKS)}"
            )
        return self


class LinearScaling(Spec):
    """Every frequency is divided by `factor`."""

    type: Literal["linear"] = "linear"
    factor: Factor


class Llama3Scaling(Spec):
    """Channels that turn under `low_freq_factor` times in the original context are divided by `factor`."""

    type: Literal["llama3"] = "llama3"
    factor: Factor
    original_max_position_embeddings: Positions
    low_freq_factor: Factor = 1.0
    high_freq_factor: Factor = 4.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be greater than low_freq_factor")
        return self


class YarnScaling(Spec):
    """YaRN. `attention_factor` multiplies cos and sin; unset, it follows from `factor`."""

    type: Literal["yarn"] = "yarn"
    factor: Factor
    original_max_position_embeddings: Positions
    beta_fast: Factor = 32.0
    beta_slow: Factor = 1.0
    attention_factor: Factor | None = None
    truncate: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.beta_fast < self.beta_slow:
            raise ValueError("beta_fast must be at least beta_slow")
        return self


RopeScaling = Annotated[
    LinearScaling | Llama3Scaling | YarnScaling, Field(discriminator="type"), BeforeValidator(tagged)
]


class AttentionSpec(Spec):
    """Causal softmax attention. The first `rotary_dim` channels of each head rotate; unset, all do."""

    type: Literal["attention"] = "attention"
    heads: SmallSize
    kv_heads: SmallSize
    head_dim: SmallSize
    rotary_dim: Annotated[Count, Field(ge=0, le=2**12)] = 0
    rope_theta: Annotated[Real, Field(gt=1, le=1e15)] = 10_000.0
    rope_scaling: RopeScaling | None = None
    qk_norm: bool = False
    output_gate: bool = False

    @classmethod
    def _with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        return {"rotary_dim": data["head_dim"], **data} if "head_dim" in data else data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"heads {self.heads} is no multiple of kv_heads {self.kv_heads}")
        if self.rotary_dim % 2 or self.rotary_dim > self.head_dim:
            raise ValueError(f"rotary_dim {self.rotary_dim} must be even and at most head_dim {self.head_dim}")
        if self.qk_norm and not self.rotary_dim:
            raise ValueError("qk_norm needs a rotary_dim above 0")
        return self


class MlpSpec(Spec):
    """A SwiGLU feed-forward network."""

    type: Literal["mlp"] = "mlp"
    width: Size


class Relu2MlpSpec(Spec):
    """A feed-forward network without a gate: up, squared ReLU, down."""

    type: Literal["relu2_mlp"] = "relu2_mlp"
    width: Size


class ExpertsSpec(Spec):
    """Routed experts, and a shared one unless `shared_width` is 0."""

    type: str
    experts: Annotated[Count, Field(gt=0, le=2**14)]
    top_k: SmallSize
    width: Size
    shared_width: Annotated[Count, Field(ge=0, le=2**20)] = 0
    renormalize: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(f"top_k {self.top_k} is more than the {self.experts} experts")
        return self


class MoeSpec(ExpertsSpec):
    """SwiGLU experts behind a softmax router. The shared expert has a sigmoid gate."""

    type: Literal["moe"] = "moe"


class Relu2MoeSpec(ExpertsSpec):
    """Squared-ReLU experts behind a sigmoid router, whose weights are multiplied by `routed_scale`."""

    type: Literal["relu2_moe"] = "relu2_moe"
    routed_scale: Factor = 1.0


BlockSpec = Annotated[
    GdnSpec
    | KdaSpec
    | CombaSpec
    | DplrSpec
    | SsdSpec
    | AttentionSpec
    | MlpSpec
    | Relu2MlpSpec
    | MoeSpec
    | Relu2MoeSpec,
    Field(discriminator="type"),
    BeforeValidator(tagged),
]


class NormSpec(Spec):
    """RMSNorm of the residual stream and of q and k. `zero_centered` scales by (1 + w), not by w."""

    eps: Annotated[Real, Field(gt=0, lt=1)] = 1e-6
    zero_centered: bool = False


class Described(Spec):
    name: Annotated[str, Field(min_length=1, max_length=255, coerce_numbers_to_str=True)]
    description: Text = ""
    dtype: Dtype = "bf16"
    notes: tuple[str, ...] = ()
    """Reports repeat these."""


class ModelConfig(Described):
    hidden: Annotated[Count, Field(gt=0, le=2**17)]
    layers: SmallSize
    vocab: Annotated[Count, Field(gt=0, le=2**22)]
    tie_embeddings: bool = False
    norm: NormSpec = NormSpec()
    blocks: Annotated[dict[BlockName, BlockSpec], Field(min_length=1), BeforeValidator(lower_case_keys)]
    pattern: Pattern

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_pattern(self.pattern, self.blocks, self.layers)
        return self

    def layer_list(self) -> tuple[Layer, ...]:
        """The block names of every layer."""
        return tuple(self.pattern[index % len(self.pattern)] for index in range(self.layers))

    def period(self) -> tuple[Layer, ...]:
        """The few layers to build for timing. Every distinct layer of the model is among them."""
        layers = self.layer_list()
        unit = len(repeating_unit(layers))
        if unit > MAX_PERIOD:
            return _sample(layers)
        return layers[: -(-MIN_PERIOD // unit) * unit]


def check_pattern(pattern: Sequence[Layer], blocks: Collection[str], layers: int) -> None:
    used = [name for layer in pattern for name in layer]
    for name in used:
        if name not in blocks:
            raise ValueError(f"pattern: {unknown('block', name, blocks)}")
    for name in blocks:
        if name not in used:
            raise ValueError(f"blocks.{name}: no layer uses it; add it to the pattern or remove it")
    if len(pattern) > layers:
        raise ValueError(f"pattern: it lists {len(pattern)} layers, but layers is {layers}")


def repeating_unit(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """The shortest start of `layers` that gives them all when repeated; the last repeat may be cut short."""
    size = next(size for size in range(1, len(layers) + 1) if layers[size:] == layers[: len(layers) - size])
    return tuple(layers[:size])


def _sample(layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
    """Each distinct layer about in proportion to its count, in the model's order."""
    counts = Counter(layers)
    seats = dict.fromkeys(counts, 1)
    for _ in range(MAX_PERIOD - len(seats)):
        seats[max(seats, key=lambda layer: counts[layer] / (seats[layer] + 0.5))] += 1
    chosen: list[int] = []
    for layer, taken in seats.items():
        places = [index for index, other in enumerate(layers) if other == layer]
        chosen += [places[(2 * seat + 1) * len(places) // (2 * taken)] for seat in range(taken)]
    return tuple(layers[index] for index in sorted(chosen))
