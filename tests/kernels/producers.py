"""The padded FP8 producers' eager formulas, and the comparison that the interpreter's and the GPU's tests share."""

import torch
import torch.nn.functional as F

from layersim.ops.base import Sampler

# batch, rows, dim, padded
SHAPES = {
    "decode": (1, 1, 1280, 16),
    "groot-dit": (1, 40, 1536, 64),
    "vla": (1, 51, 2048, 64),
    "vision": (1, 105, 1280, 128),
    "prefill": (2, 277, 2048, 320),
}
E4M3 = torch.float8_e4m3fn
SCALE = 0.011
"""Small enough that some values are clamped."""
NAN_BYTE = 0x7F


def quantised(values, scale):
    return (values.bfloat16().float() / scale).clamp(-448, 448).to(E4M3)


def buffer(rows, dim, device):
    return torch.full((rows, dim), NAN_BYTE, dtype=torch.uint8, device=device).view(E4M3)


def norm_arguments(batch, rows, dim, padded, device="cpu"):
    make = Sampler(torch.device(device), torch.bfloat16)
    gamma, beta = make.normal(batch, 2 * dim, std=0.5).chunk(2, dim=1)
    # Values near sqrt(eps), so that a kernel which drops eps fails.
    x, scale = make.normal(batch, rows, dim, std=2e-3), torch.tensor([SCALE], device=device)
    return x, make.normal(dim), gamma, beta, scale, buffer(batch * padded, dim, device)


def swiglu_arguments(batch, rows, dim, padded, device="cpu"):
    make = Sampler(torch.device(device), torch.bfloat16)
    gate, up = make.normal(batch, rows, 2 * dim, std=2)[..., dim:], make.normal(batch, rows, dim)
    return gate, up, torch.tensor([SCALE], device=device), buffer(batch * padded, dim, device)


def assert_close(got, expected):
    def steps(values):
        bits = values.view(torch.uint8).int()
        return torch.where(bits < 128, bits, 128 - bits)

    assert not got.float().isnan().any()
    apart = (steps(got) - steps(expected)).abs()
    assert apart.max() <= 1
    assert apart.count_nonzero() < 1e-3 * apart.numel()


def check_norm(batch, rows, dim, padded, device="cpu", produce=None):
    if produce is None:
        from layersim.kernels.padded_norm_fp8 import padded_norm_fp8 as produce

    x, weight, gamma, beta, scale, out = args = norm_arguments(batch, rows, dim, padded, device)
    assert produce(*args) is out
    normed = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
    values = (1 + gamma.float()[:, None]) * normed * weight.float() + beta.float()[:, None]
    out = out.view(batch, padded, dim)
    assert_close(out[:, :rows], quantised(values, scale))
    assert not out.view(torch.uint8)[:, rows:].any()


def check_swiglu(batch, rows, dim, padded, device="cpu", produce=None):
    if produce is None:
        from layersim.kernels.padded_swiglu_fp8 import padded_swiglu_fp8 as produce

    gate, up, scale, out = args = swiglu_arguments(batch, rows, dim, padded, device)
    assert produce(*args) is out
    assert_close(out[: batch * rows], quantised(F.silu(gate.float()) * up.float(), scale).flatten(0, 1))
    assert not out.view(torch.uint8)[batch * rows :].any()
