"""Refusing a backward pass that a library cannot do, before its forward pass runs."""

from typing import Any

import torch
from torch import Tensor

from layersim.spec.errors import LayersimError


def refuse_gradients(reason: str, *args: Any) -> None:
    """Raises if a backward pass may follow a call with these arguments."""
    if torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
        raise LayersimError(reason)
