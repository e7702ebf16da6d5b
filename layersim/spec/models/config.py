"""A model as data: named blocks, and a pattern of layers over them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from layersim.spec.errors import listing, unknown
from layersim.spec.io.counts import shown
from layersim.spec.io.fields import ANY_CASE_KEYS, Count, Factor, Name, Real, SmallSize, Spec, Text, one_of
from layersim.spec.models.blocks import AttentionSpec, BlockSpec, DenseSpec, ExpertsSpec, SoftmaxSpec
from layersim.spec.models.precision import (
    FOUR_BIT,
    HEAD,
    INT4_GROUP,
    INT4_GROUPS,
    KV_DTYPES,
    MTP,
    SCALINGS,
    SHARED,
    Precision,
)

DTYPES = ("bf16", *SCALINGS, "fp16", *FOUR_BIT)
RESERVED_BLOCKS = ("embedding", "head")
MIN_PERIOD = 4
MAX_PERIOD = 8
BIDIRECTIONAL_IMAGES = "bidirectional_images"
TRAITS = (*(kind.model_fields["type"].default for kind in get_args(get_args(BlockSpec)[0])), BIDIRECTIONAL_IMAGES)
"""What a preset can tell models apart by: the types of block, and one key of a model file."""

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


Dtype = Annotated[str, one_of("dtype", DTYPES)]
BlockName = Annotated[str, AfterValidator(_block_name)]
Pattern = Annotated[
    tuple[Annotated[tuple[Name, ...], Field(min_length=1, max_length=16), BeforeValidator(_layer)], ...],
    Field(min_length=1),
]
"""Each layer's block names. The pattern repeats until there are `layers` layers."""


class NormSpec(Spec):
    """RMSNorm of the residual stream and of q and k. `zero_centered` scales by (1 + w), not by w."""

    eps: Annotated[Real, Field(gt=0, lt=1)] = 1e-6
    zero_centered: bool = False
    sandwich: bool = False
    """Whether each block's output is normed too, before it joins the residual stream."""


class QuantizationSpec(Spec):
    """What a checkpoint says besides its `dtype`. None of it applies when `--dtype` names another format."""

    dtypes: Annotated[dict[str, Dtype], ANY_CASE_KEYS] = Field(default_factory=dict)
    """The parts in another format: a block, its shared expert as `moe.shared`, `mtp.attention` and so on, or `head`."""
    group: Count = INT4_GROUP
    zeros: bool = False
    kv_dtype: Annotated[str, one_of("kv_dtype", KV_DTYPES)] = "bf16"

    def _problems(self) -> Iterator[str]:
        if self.group not in INT4_GROUPS:
            yield f"group {self.group} is not one that the kernels take; use {listing(INT4_GROUPS)}"


class NamedModel(Spec):
    """The fields that language models and robot models share."""

    name: Annotated[str, Field(min_length=1, max_length=255, coerce_numbers_to_str=True)]
    description: Text = ""
    dtype: Dtype = "bf16"
    notes: tuple[str, ...] = ()
    """These are shown in every report."""

    @property
    def stage_names(self) -> tuple[str, ...]:
        """The parts that a report lists separately. A language model has none."""
        return ()

    @property
    def traits(self) -> set[str]:
        """Those of `TRAITS` that it has. A robot model has none."""
        return set()

    def precision(self, dtype: str, kv_dtype: str = "bf16") -> Precision:
        return Precision(dtype, kv_dtype=kv_dtype)

    def default_kv_dtype(self, dtype: str) -> str:
        """The KV cache's type that vLLM takes from the checkpoint."""
        return "bf16"


class LayerStack(Spec):
    """Layers that repeat a pattern of named blocks."""

    UNMODELLED_KEYS: ClassVar[tuple[str, ...]] = ("sinks", "scale", "joint_qk_norm")
    """The keys of attention that only a language model's blocks act on."""

    hidden: Annotated[Count, Field(gt=0, le=2**17)]
    layers: SmallSize
    blocks: dict[str, Any]
    pattern: Pattern

    def _problems(self) -> Iterator[str]:
        used = [name for layer in self.pattern for name in layer]
        for name in used:
            if name not in self.blocks:
                yield f"pattern: {unknown('block', name, self.blocks)}"
        for name in self.blocks:
            if name not in used:
                yield f"blocks.{name}: no layer uses it; add it to the pattern or remove it"
        for name, spec in self.blocks.items():
            yield from (
                f"blocks.{name}: {key} is not modelled in a stage"
                for key in self.UNMODELLED_KEYS
                if getattr(spec, key, None)
            )
        if len(self.pattern) > self.layers:
            yield f"pattern: it lists {len(self.pattern)} layers, but layers is {self.layers}"

    def layer_list(self) -> tuple[Layer, ...]:
        """The block names of every layer."""
        return tuple(self.pattern[index % len(self.pattern)] for index in range(self.layers))


class ModelConfig(LayerStack, NamedModel):
    UNMODELLED_KEYS: ClassVar[tuple[str, ...]] = ()

    vocab: Annotated[Count, Field(gt=0, le=2**22)]
    tie_embeddings: bool = False
    embedding_scale: Factor = 1.0
    mtp: bool = False
    """Whether it has a multi-token prediction layer, which only `--draft` builds."""
    split_mtp: bool = True
    """Whether the ranks split the MTP layer's first projection. If not, each holds all of it."""
    bidirectional_images: bool = False
    """Whether an image's tokens see each other. Only text is modelled, but an engine picks its attention by this."""
    norm: NormSpec = NormSpec()
    quantization: QuantizationSpec = QuantizationSpec()
    blocks: Annotated[dict[BlockName, BlockSpec], Field(min_length=1), ANY_CASE_KEYS]

    @property
    def hidden_sizes(self) -> list[int]:
        return [self.hidden]

    @property
    def traits(self) -> set[str]:
        return {*(spec.type for spec in self.blocks.values()), *[BIDIRECTIONAL_IMAGES] * self.bidirectional_images}

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        if self.norm.zero_centered and any(getattr(spec, "joint_qk_norm", False) for spec in self.blocks.values()):
            yield "norm: zero_centered is not modelled together with joint_qk_norm"
        if self.mtp and len(self.mtp_layer()) < 2:
            yield "mtp: the MTP layer copies the model's attention and feed-forward blocks, so it needs one of each"
        yield from (f"quantization.dtypes: {problem}" for problem in self._quantization_problems())

    def _quantization_problems(self) -> Iterator[str]:
        dtypes = self.quantization.dtypes
        parts = [*self.blocks, *(name + SHARED for name, spec in self.blocks.items() if isinstance(spec, ExpertsSpec))]
        for name in dtypes:
            if name != HEAD and name.removeprefix(MTP) not in parts:
                yield str(unknown("part", name, [*parts, HEAD]))
        if len(kinds := sorted({self.dtype, *dtypes.values()} & set(SCALINGS))) > 1:
            yield f"{listing(kinds, 'and')} are not modelled in one model"
        if {"fp16", "mxfp4"} & set(dtypes.values()):
            yield "fp16 and mxfp4 are modelled only as the dtype of a whole model"
        if dtypes.get(HEAD, "bf16") not in ("bf16", *(() if self.tie_embeddings else FOUR_BIT)):
            yield f"{'a tied' if self.tie_embeddings else 'the'} head is not modelled in {dtypes[HEAD]}"

    def precision(self, dtype: str, kv_dtype: str = "bf16") -> Precision:
        own = self.quantization if dtype == self.dtype else QuantizationSpec()
        exceptions = tuple(own.dtypes.items())
        return Precision(dtype, kv_dtype=kv_dtype, exceptions=exceptions, group=own.group, zeros=own.zeros)

    def default_kv_dtype(self, dtype: str) -> str:
        cached = any(isinstance(spec, AttentionSpec) for spec in self.blocks.values())
        return self.quantization.kv_dtype if cached and dtype == self.dtype else "bf16"

    def mtp_layer(self) -> Layer:
        """The model's last attention block, and its last feed-forward block."""
        names = [name for layer in self.pattern for name in layer if name in self.blocks]
        kinds = SoftmaxSpec, DenseSpec | ExpertsSpec
        return tuple(name for kind in kinds for name in [n for n in names if isinstance(self.blocks[n], kind)][-1:])

    def period(self) -> tuple[Layer, ...]:
        """The few layers to build for timing. Every distinct layer of the model is among them."""
        layers = self.layer_list()
        unit = len(repeating_unit(layers))
        if unit > MAX_PERIOD:
            return _sample(layers)
        return layers[: -(-MIN_PERIOD // unit) * unit]


def repeating_unit(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """The shortest start of `layers` that gives them all when repeated; the last repeat may be cut short."""
    size = next(size for size in range(1, len(layers) + 1) if layers[size:] == layers[: len(layers) - size])
    return tuple(layers[:size])


def _sample(layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
    """Picks each distinct layer roughly in proportion to its count, and keeps the model's order."""
    counts = Counter(layers)
    picks = dict.fromkeys(counts, 1)
    for _ in range(MAX_PERIOD - len(picks)):
        picks[max(picks, key=lambda layer: counts[layer] / (picks[layer] + 0.5))] += 1
    chosen: list[int] = []
    for layer, taken in picks.items():
        places = [index for index, other in enumerate(layers) if other == layer]
        chosen += [places[(2 * pick + 1) * len(places) // (2 * taken)] for pick in range(taken)]
    return tuple(layers[index] for index in sorted(chosen))
