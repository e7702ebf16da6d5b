"""Whether a rank's matrices can be quantised: GEMMs take whole tiles, and scales whole blocks or groups."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from layersim.spec.errors import LayersimError, listing
from layersim.spec.models.blocks import ClampedMoeSpec, ExpertsSpec, Relu2MoeSpec
from layersim.spec.models.catalog import Config
from layersim.spec.models.config import DTYPES
from layersim.spec.models.precision import BLOCK, FOUR_BIT, SCALINGS, Precision, padded_expert_width
from layersim.spec.models.robot import StageMlp, VlaConfig
from layersim.spec.request.parallelism import MAX_TP, Parallelism, Rank, shard

_OUTPUT_SIZES = ("key width", "projection width")
"""These sizes are no matrix's inputs, so the groups of a 4-bit format need not divide them."""
_EXPERTS_HIDDEN = {"int4": 128, "nvfp4": 128, "mxfp4": 64}
"""The kernels of 4-bit experts take a hidden size in multiples of this."""
FP16_NOTE = (
    "fp16 is timed with the bf16 kernels, which move the same bytes at the same tensor-core rate; "
    "any difference in the card's power is left out"
)


def check_sizes(config: Config, rank: Rank, dtype: str) -> None:
    if what := _not_modelled(rank.config, rank.config.precision(dtype)):
        others = listing(other for other in DTYPES if fits_dtype(rank, other))
        raise LayersimError(f"{config.name} {what}; use --dtype {others}")
    if not (fault := _misfit(rank.config, rank.config.precision(dtype))):
        return
    ways_out, layout = [], rank.parallelism
    if tps := [tp for tp in range(1, MAX_TP + 1) if _works(config, replace(layout, tp=tp), dtype)]:
        ways_out.append(f"--tp {listing(tps)}")
    if not layout.whole_experts and _works(config, replace(layout, ep=True), dtype):
        ways_out.append("--ep, which keeps experts whole")
    ways_out.append(f"--dtype {listing(other for other in DTYPES if fits_dtype(rank, other))}")
    own, multiple, size = fault
    rule = f"whole {BLOCK} x {BLOCK} blocks" if own == "fp8" else f"sizes in multiples of {multiple}"
    raise LayersimError(
        f"{own} needs {rule}, but at --tp {layout.tp} {config.name} has {size}; use {'; or '.join(ways_out)}"
    )


def fits_dtype(rank: Rank, dtype: str) -> bool:
    precision = rank.config.precision(dtype)
    return not (_not_modelled(rank.config, precision) or _misfit(rank.config, precision))


def padded_width(width: int, precision: Precision) -> int:
    """A robot model's MLP is padded with zero channels to this width."""
    return -(-width // precision.multiple) * precision.multiple


def padding_notes(config: Config, precision: Precision) -> Iterator[str]:
    """Says how the step differs from what the name of its dtype suggests."""
    for name, block in config.blocks.items():
        if isinstance(block, StageMlp) and (width := padded_width(block.width, precision)) != block.width:
            yield f"{precision.dtype} pads {name} from a width of {block.width:,} to {width:,}"
    if precision.dtype == "fp16":
        yield FP16_NOTE
    for dtype in precision.dtypes:
        if names := [name for name, own in precision.exceptions if own == dtype]:
            yield f"the checkpoint has {listing(names, 'and')} in {dtype}"
    if config.default_kv_dtype(precision.dtype) not in ("bf16", precision.kv_dtype):
        yield "the checkpoint asks for an FP8 KV cache, as with --kv-dtype fp8; the cache is timed and sized in bf16"


def _works(config: Config, parallelism: Parallelism, dtype: str) -> bool:
    with suppress(LayersimError):
        return fits_dtype(shard(config, parallelism), dtype)
    return False


def _not_modelled(config: Config, precision: Precision) -> str | None:
    """The end of a sentence about a model that has no ops in its format."""
    if isinstance(config, VlaConfig):
        return f"is a robot model, which layersim does not model in {precision.dtype}" if precision.four_bit else None
    experts = [(spec, precision.experts_dtype(name)) for name, spec in config.blocks.items()]
    experts = [(spec, dtype) for spec, dtype in experts if isinstance(spec, ExpertsSpec)]
    for spec, dtype in experts:
        if dtype in ("bf16", "fp16"):
            continue
        if isinstance(spec, Relu2MoeSpec):
            return f"has squared-ReLU experts, which layersim does not model in {dtype}"
        if isinstance(spec, ClampedMoeSpec) != (dtype == "mxfp4"):
            kind = "without gpt-oss's" if dtype == "mxfp4" else "with biases and a"
            return f"has experts {kind} clamped SwiGLU, which layersim does not model in {dtype}"
    return (
        "has no experts, and mxfp4 is modelled only for those" if precision.dtype == "mxfp4" and not experts else None
    )


def _misfit(config: Config, precision: Precision) -> tuple[str, int, str] | None:
    """A format, the multiple that it needs, and a size that is none."""
    found = ((dtype, each, f"{what} of {size}") for dtype, each, what, size in _needs(config, precision) if size % each)
    return next(found, None)


def _needs(config: Config, precision: Precision) -> Iterator[tuple[str, int, str, int]]:
    """Each size of a quantised matrix, after its format, the multiple that it needs, and its name."""
    sizes = [(dtype, "a hidden size", hidden) for dtype in precision.dtypes for hidden in config.hidden_sizes]
    for name, block in config.blocks.items():
        for what, size in block.fp8_sizes().items():
            routed = isinstance(block, ExpertsSpec) and "shared" not in what
            dtype = precision.experts_dtype(name) if routed else precision.dense_dtype(name)
            if routed and dtype in FOUR_BIT:
                yield dtype, _EXPERTS_HIDDEN[dtype], "a hidden size", config.hidden_sizes[0]
            # vLLM splits mxfp4 experts at the edges of groups, and pads each rank's share.
            sizes.append((dtype, what, padded_expert_width(size) if dtype == "mxfp4" else size))
    for dtype, what, size in sizes:
        if dtype in SCALINGS:
            yield dtype, precision.multiple, what, size
        elif dtype in FOUR_BIT and not what.endswith(_OUTPUT_SIZES):
            yield dtype, precision.group_of(dtype), what, size
