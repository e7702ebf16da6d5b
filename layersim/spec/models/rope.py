"""The frequencies of rotary position embeddings."""

import math

from layersim.spec.models.blocks import AttentionSpec
from layersim.spec.models.rope_scaling import LinearScaling, Llama3Scaling, YarnScaling


def frequencies(spec: AttentionSpec) -> tuple[list[float], float]:
    """The `rotary_dim / 2` inverse frequencies, and the factor that multiplies cos and sin."""
    plain = [spec.rope_theta ** (-channel / spec.rotary_dim) for channel in range(0, spec.rotary_dim, 2)]
    scaling = spec.rope_scaling
    magnitude = 1.0
    match scaling:
        case None:
            return plain, magnitude
        case LinearScaling():
            slowed = [1.0] * len(plain)
        case Llama3Scaling():
            slowed = _llama3_ramp(plain, scaling)
        case YarnScaling():
            slowed = _yarn_ramp(spec, scaling)
            magnitude = scaling.attention_factor or 1 + 0.1 * math.log(max(scaling.factor, 1))
    shares = [min(max(share, 0.0), 1.0) for share in slowed]
    blend = [1 - share + share / scaling.factor for share in shares]
    return [frequency * scale for frequency, scale in zip(plain, blend, strict=True)], magnitude


def _llama3_ramp(plain: list[float], scaling: Llama3Scaling) -> list[float]:
    """How far each frequency is slowed: not at all at 0 or less, by the whole factor at 1 or more."""
    turns = [scaling.original_max_position_embeddings * frequency / math.tau for frequency in plain]
    width = scaling.high_freq_factor - scaling.low_freq_factor
    return [(scaling.high_freq_factor - turn) / width for turn in turns]


def _yarn_ramp(spec: AttentionSpec, scaling: YarnScaling) -> list[float]:
    """As `_llama3_ramp`, but linear in the frequency's index."""

    def index_with(turns: float) -> float:
        period = scaling.original_max_position_embeddings / turns
        return spec.rotary_dim / 2 * math.log(period / math.tau, spec.rope_theta)

    low, high = index_with(scaling.beta_fast), index_with(scaling.beta_slow)
    if scaling.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, spec.rotary_dim - 1)
    return [(index - low) / (high - low or 0.001) for index in range(spec.rotary_dim // 2)]
