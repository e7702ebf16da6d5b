"""A vision-language-action model as data: stages, each a pattern of layers over named blocks."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from layersim.spec.io.fields import Count, Real, Size, SmallSize, Spec, lower_case, lower_case_keys, tagged
from layersim.spec.models.blocks import AttentionSpec, MlpSpec
from layersim.spec.models.config import BlockName, Described, Layer, Pattern, check_pattern

MAX_VIEWS = 64
MAX_STEPS = 100
MAX_LAYERS = 256
OWN_BLOCKS = ("adapter", "time", "output")
"""Names that a stage gives to its parts outside the layers."""

_WORD = BeforeValidator(lower_case)
Widths = Annotated[tuple[Size, ...], Field(max_length=8)]


class StageNorm(Spec):
    """`adaptive` takes a scale and a shift, and with `gated` a residual gate, from the time embedding."""

    type: Annotated[Literal["rms", "layer"], _WORD] = "rms"
    eps: Annotated[Real, Field(gt=0, lt=1)] = 1e-6
    weight: Annotated[Literal["plain", "zero_centered", "none"], _WORD] = "plain"
    adaptive: Annotated[Literal["none", "scale_shift", "gated"], _WORD] = "none"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.adaptive != "none" and self.weight != "none" and (self.type, self.weight) != ("rms", "plain"):
            raise ValueError("an adaptive norm has a weight only if it is rms with weight plain; set weight: none")
        return self


class StageAttention(AttentionSpec):
    """`keys` come from the stage's own rows, from the prefix (`cross`), or from both (`prefix`)."""

    causal: bool = False
    bias: Annotated[Literal["none", "qkv", "all"], _WORD] = "none"
    keys: Annotated[Literal["own", "cross", "prefix"], _WORD] = "own"
    mask: Annotated[Literal["none", "text", "image"], _WORD] = "none"
    window: Size | None = None
    norm: StageNorm | None = None

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        rules = {
            "output_gate is not modelled in a stage": self.output_gate,
            "cross-attention needs rotary_dim: 0": self.keys == "cross" and self.rotary_dim,
            "mask only goes with keys: cross": self.mask != "none" and self.keys != "cross",
            "causal and window only go with keys: own": self.keys != "own" and (self.causal or self.window),
        }
        if broken := next((rule for rule, applies in rules.items() if applies), None):
            raise ValueError(broken)
        return self


class StageMlp(MlpSpec):
    activation: Annotated[Literal["swiglu", "gelu", "gated_gelu"], _WORD] = "swiglu"
    bias: bool = False
    norm: StageNorm | None = None

    def fp8_sizes(self) -> dict[str, int]:
        """None, because the width is padded to what FP8 needs."""
        return {}


StageBlock = Annotated[StageAttention | StageMlp, Field(discriminator="type"), BeforeValidator(tagged)]


def _not_own(name: str) -> str:
    if name in OWN_BLOCKS:
        raise ValueError(f"a stage keeps the name {name} for itself; choose another")
    return name


class Stage(Spec):
    """Pre-norm layers. `norm` precedes each block that has none of its own, and by default ends the stage."""

    hidden: Annotated[Count, Field(gt=0, le=2**15)]
    layers: Annotated[Count, Field(gt=0, le=MAX_LAYERS)]
    norm: StageNorm = StageNorm()
    final_norm: StageNorm | None = None
    blocks: Annotated[
        dict[Annotated[BlockName, AfterValidator(_not_own)], StageBlock],
        Field(min_length=1),
        BeforeValidator(lower_case_keys),
    ]
    pattern: Pattern

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_pattern(self.pattern, self.blocks, self.layers)
        return self

    def layer_list(self) -> tuple[Layer, ...]:
        return tuple(self.pattern[index % len(self.pattern)] for index in range(self.layers))

    def attentions(self) -> list[StageAttention]:
        """One for each attention block of each layer, in order."""
        every = (self.blocks[name] for layer in self.layer_list() for name in layer)
        return [block for block in every if isinstance(block, StageAttention)]

    @property
    def adaptive(self) -> bool:
        norms = self.norm, self.final_norm, *(block.norm for block in self.blocks.values())
        return any(norm and norm.adaptive != "none" for norm in norms)


class VisionStage(Stage):
    patches: SmallSize
    """Of one view."""
    patch_values: Size
    merge: SmallSize = 1
    """Patches that are joined into one token."""
    projector: Widths = ()
    """The hidden widths of the network that takes those tokens to the language model's width."""


class LanguageStage(Stage):
    vocab: Annotated[Count, Field(gt=0, le=2**22)]


class ActionStage(Stage):
    rows: SmallSize
    action_size: SmallSize
    encoder: Widths = ()
    """The hidden widths between the noisy actions and the first layer, as `decoder` has those after the last."""
    decoder: Widths = ()
    time: Widths = ()
    """The time embedding's width, then the outputs of its projections."""
    output: Size | None = None
    """The width of a projection that ends the network itself, before the decoder."""


class Stages(Spec):
    vision: VisionStage
    language: LanguageStage
    refiner: Stage | None = None
    """Further layers over the prefix."""
    action: ActionStage

    def items(self) -> Iterator[tuple[str, Stage]]:
        return ((name, stage) for name in type(self).model_fields if (stage := getattr(self, name)))


class VlaConfig(Described):
    """Has `ModelConfig`'s ways to list layers and blocks, with names such as `action.cross`."""

    views: Annotated[Count, Field(gt=0, le=MAX_VIEWS)]
    steps: Annotated[Count, Field(gt=0, le=MAX_STEPS)]
    text_tokens: SmallSize
    stages: Stages

    @model_validator(mode="after")
    def _check(self) -> Self:
        if broken := next(_faults(self.stages), None):
            raise ValueError(f"stages.{broken}")
        return self

    @property
    def image_tokens(self) -> int:
        return self.views * self.stages.vision.patches // self.stages.vision.merge

    @property
    def prefix_tokens(self) -> int:
        return self.image_tokens + self.text_tokens

    @property
    def hidden(self) -> int:
        return self.stages.language.hidden

    @property
    def hidden_sizes(self) -> list[int]:
        return [stage.hidden for _, stage in self.stages.items()]

    @property
    def stage_names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.stages.items())

    @property
    def layers(self) -> int:
        return sum(stage.layers for _, stage in self.stages.items())

    @property
    def blocks(self) -> dict[str, Any]:
        return {f"{of}.{name}": block for of, stage in self.stages.items() for name, block in stage.blocks.items()}

    def layer_list(self) -> tuple[Layer, ...]:
        layers = ((of, layer) for of, stage in self.stages.items() for layer in stage.layer_list())
        return tuple(tuple(f"{of}.{name}" for name in layer) for of, layer in layers)

    def period(self) -> tuple[Layer, ...]:
        """All of them: a few layers of an action network would stay in the L2 cache, which the whole cannot."""
        return self.layer_list()


def _faults(stages: Stages) -> Iterator[str]:
    vision, action = stages.vision, stages.action
    if vision.patches % vision.merge:
        yield f"vision: merge {vision.merge} does not divide its {vision.patches} patches"
    if stages.refiner and stages.refiner.hidden != stages.language.hidden:
        yield f"refiner: hidden must be the language stage's, {stages.language.hidden}"
    if action.adaptive != bool(action.time):
        yield "action: adaptive norms and `time` go together; give both or neither"
    for name, stage in stages.items():
        if stage is not action and (stage.adaptive or any(block.keys != "own" for block in stage.attentions())):
            yield f"{name}: only the action stage can have adaptive norms or attend to the prefix"
        for window in (block.window for block in stage.attentions() if block.window):
            if stage is not vision or vision.patches % window:
                yield f"{name}: a window must divide the patches of a view, in the vision stage"
    joined = [(block.kv_heads, block.head_dim) for block in action.attentions() if block.keys == "prefix"]
    if joined and joined != [(block.kv_heads, block.head_dim) for block in stages.language.attentions()]:
        yield "action: with keys: prefix, it needs the language stage's count of layers, KV heads and head size"
