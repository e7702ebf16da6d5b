"""The ways to stretch rotary position embeddings to a longer context."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from layersim.spec.io.fields import Count, Factor, Spec, tagged

Positions = Annotated[Count, Field(gt=0, le=2**30)]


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
