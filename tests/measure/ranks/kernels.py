"""Kernels that misbehave on rank 1 only."""

import os
import signal
import time

import torch.distributed as dist

from layersim.ops import OPS


def dies_among_the_ranks(gate_up):
    """By then rank 0 is on its way into a collective."""
    if dist.is_initialized() and dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGSEGV)
    return OPS["swiglu"].reference(gate_up)


def slow_on_rank_1(gate_up):
    if dist.is_initialized() and dist.get_rank() == 1:
        time.sleep(0.1)
    return OPS["swiglu"].reference(gate_up)
