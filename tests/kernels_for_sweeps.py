"""Users' kernels for `bench`: with faults in their backward pass, or only at some sizes."""

import os
import signal

import torch

from layersim.ops import OPS

swiglu = OPS["swiglu"].reference


def no_gradient(gate_up):
    return swiglu(gate_up).detach()


def half_gradient(gate_up):
    out = swiglu(gate_up)
    return (out + out.detach()) / 2


def wrong_at_48_tokens(gate_up):
    return swiglu(gate_up) * (1.1 if len(gate_up) == 48 else 1)


def crashes_at_48_tokens(gate_up):
    if len(gate_up) == 48:
        os.kill(os.getpid(), signal.SIGSEGV)
    return swiglu(gate_up)


def needs_switch(gate_up):
    return swiglu(gate_up) if os.environ.get("FLA_USE_TMA") == "1" else torch.zeros(1)
