"""Routed SwiGLU experts for few tokens, in two launches."""

from torch import Tensor

from layersim.kernels.decode.experts_by_choice import by_choice
from layersim.kernels.decode.experts_by_expert import by_expert
from layersim.kernels.decode.tiles import expert_tiles
from layersim.kernels.expert_choices import require_experts


def experts(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, first: int, total: int) -> Tensor:
    """Each token's weighted expert outputs, [tokens, top_k, hidden], with zeros for experts of other ranks.

    gate_up [held, 2 * width, hidden] and down [held, hidden, width] are the experts from number `first` of `total`.
    A token's choices must differ, as those of a top k do.
    """
    require_experts(x, gate_up, down, weights, ids, multiple=32)
    (_, hidden, width), (tokens, top_k) = down.shape, ids.shape
    if tokens > 256 or top_k > 16:
        raise ValueError(f"it takes at most 256 tokens with 16 choices each, not {tokens} with {top_k}")
    if hidden % 256 or width > 1024:
        raise ValueError(f"hidden must be a multiple of 256, and width at most 1,024, not {hidden} and {width}")
    up, back = expert_tiles(tokens, top_k, total, hidden, width)
    if up.tokens == 1:
        return by_choice(x, gate_up, down, weights, ids, first, up, back)
    return by_expert(x, gate_up, down, weights, ids, first, total, up, back)
