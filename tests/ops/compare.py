"""Comparing tensors by relative error."""

import torch

from layersim.ops.base import Sampler

CPU = torch.device("cpu")


def sampler(dtype=torch.float32):
    return Sampler(CPU, dtype)


def relative_error(got, expected):
    """That of the worst row, so that one wrong token cannot hide among many right ones."""
    assert got.shape == expected.shape
    got, expected = got.double().flatten(1), expected.double().flatten(1)
    return ((got - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
