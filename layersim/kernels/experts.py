"""Routed SwiGLU experts: sort the rows, then two GEMMs."""

import torch
from torch import Tensor

from layersim.kernels.expert_rows import sorted_rows
from layersim.kernels.experts_down import project_down
from layersim.kernels.experts_up import project_up
from layersim.kernels.launch import require, sizes

MULTIPLE = 64
FEW_ROWS = 48
"""With fewer than this for each expert, reading the weights is all the work, and smaller tiles are faster."""


def experts(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, first: int, total: int) -> Tensor:
    """Each token's weighted expert outputs, [tokens, top_k, hidden], with zeros for experts of other ranks.

    gate_up [held, 2 * width, hidden] and down [held, hidden, width] are the experts from number `first` of `total`.
    """
    (held, size, width), (tokens, top_k) = sizes("down", down, 3), sizes("ids", ids, 2)
    if size % MULTIPLE or width % MULTIPLE:
        raise ValueError(f"hidden and width must be multiples of {MULTIPLE}, not {size} and {width}")
    require("x", x, (tokens, size), dense=True)
    require("gate_up", gate_up, (held, 2 * width, size), dense=True)
    require("down", down, (held, size, width), dense=True)
    require("weights", weights, (tokens, top_k), torch.float32, dense=True)
    require("ids", ids, (tokens, top_k), torch.int32, dense=True)
    rows = 64 if tokens * top_k < FEW_ROWS * total else 128
    order, tiles = sorted_rows(ids, first, held, rows)
    hidden = project_up(x, gate_up, weights, order, tiles, rows)
    return project_down(hidden, down, order, tiles, rows).view(tokens, top_k, size)
