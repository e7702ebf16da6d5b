"""Our kernels for the steps around a prefill's GDN scan and attention."""

from typing import Any

from torch import Tensor

from layersim.backends.limits import FP8_CARDS, at_most, multiple_of, one_of, scaled_by
from layersim.backends.triton.glue import CONV_WIDTHS, conv_tiles
from layersim.backends.triton.library import LIBRARY, of_part
from layersim.ops.batch import Batch
from layersim.spec.calls import Shape
from layersim.spec.models.precision import BLOCK


def _one_head_size(shape: Shape) -> str | None:
    return None if shape["key_dim"] == shape["value_dim"] else "it needs heads of one size for keys and values"


@LIBRARY.backend(
    "conv+gdn_inputs",
    "layersim_conv_gdn_inputs",
    limits=(of_part("conv", CONV_WIDTHS), of_part("gdn_inputs", one_of("key_dim", 32, 64, 128, 256), _one_head_size)),
)
def conv_gdn_inputs(x: Tensor, weight: Tensor, cache: Tensor, batch: Batch, *rest: Any) -> tuple[Tensor, ...]:
    from layersim.kernels.prefill.conv_gdn import conv_gdn_inputs

    return conv_gdn_inputs(x, weight, cache, conv_tiles(batch), *rest)


@LIBRARY.backend("state_load", "layersim_move_states", options=("cache_bytes",))
def state_load(cache: Tensor, batch: Batch) -> Tensor:
    from layersim.kernels.prefill.states import load_states

    return load_states(cache, batch.slots, batch.continues)


@LIBRARY.backend("state_store", "layersim_move_states", options=("cache_bytes",))
def state_store(out: Tensor, state: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    from layersim.kernels.prefill.states import store_states

    store_states(state, cache, batch.slots)
    return out


@LIBRARY.backend("rotary", "layersim_rotary", limits=(multiple_of("rotary_dim", 2), at_most("head_dim", 1024)))
def rotary(*args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    from layersim.kernels.prefill.rotary import rotary

    return rotary(*args)


@LIBRARY.backend(
    "gated_norm_fp8", "layersim_gated_fp8", limits=(scaled_by("block"), one_of("dim", BLOCK)), generations=FP8_CARDS
)
def gated_norm_fp8(x: Tensor, z: Tensor, weight: Tensor, eps: float, *unused: Any) -> tuple[Tensor, Tensor]:
    from layersim.kernels.prefill.gated_fp8 import gated_fp8

    return gated_fp8(x, z, weight, eps)


@LIBRARY.backend(
    "attention_gate_fp8",
    "layersim_gated_fp8",
    limits=(scaled_by("block"), multiple_of("head_dim", BLOCK)),
    generations=FP8_CARDS,
)
def attention_gate_fp8(x: Tensor, gate: Tensor, *unused: Any) -> tuple[Tensor, Tensor]:
    from layersim.kernels.prefill.gated_fp8 import gated_fp8

    return gated_fp8(x, gate, None, 0.0)


@LIBRARY.backend("kv_cache", "layersim_kv_cache")
def kv_cache(k: Tensor, v: Tensor, cache: Tensor, batch: Batch) -> None:
    from layersim.kernels.prefill.kv_cache import write_kv

    write_kv(k, v, cache, batch.new_kv_rows)
