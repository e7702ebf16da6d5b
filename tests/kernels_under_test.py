"""Users' kernels, right and wrong, that the tests plug in by name."""

import os
import signal
import time

import torch

from layersim.measure.op.checking import LONG, RAGGED
from layersim.ops import OPS

gdn = OPS["gdn"].reference
swiglu = OPS["swiglu"].reference


def right_gdn(*args):
    return gdn(*args)


def ignores_initial_state(q, k, v, log_decay, beta, state, batch):
    return gdn(q, k, v, log_decay, beta, torch.zeros_like(state), batch)


def transposes_state(q, k, v, log_decay, beta, state, batch):
    out, final = gdn(q, k, v, log_decay, beta, state.mT, batch)
    return out, final.mT.contiguous()


def skips_lone_token(q, k, v, log_decay, beta, state, batch):
    out, final = gdn(q, k, v, log_decay, beta, state, batch)
    for piece, rows in batch.spans():
        if piece.length == 1:
            out[rows] *= 0.8
    return out, final


def forgets_final_state(*args):
    return gdn(*args)[0]


def right_swiglu(gate_up):
    return swiglu(gate_up)


SLOW_MS = 100
"""Far above the few ms that a busy host's scheduler can add to any call."""


def slow_swiglu(gate_up):
    time.sleep(SLOW_MS / 1e3)
    return swiglu(gate_up)


def three_percent_high(gate_up):
    return swiglu(gate_up) * 1.03


def gives_nan(gate_up):
    return swiglu(gate_up) * float("nan")


def overwrites_input(gate_up):
    out = swiglu(gate_up)
    gate_up.zero_()
    return out


def _after_the_check(fault):
    """Passes the check against the reference, and then fails inside the layer."""

    def kernel(gate_up):
        out = swiglu(gate_up)
        if len(gate_up) not in (sum(RAGGED), LONG):
            fault(out)
        return out

    return kernel


def _fail_to_compile(out):
    raise RuntimeError("ptxas fatal: too many registers")


def _write_far_away(out):
    from examples.my_kernels import my_swiglu_kernel

    my_swiglu_kernel[1 << 16, 1](out, out, 1 << 28, 1024)


hangs = _after_the_check(lambda out: time.sleep(600))
segfaults = _after_the_check(lambda out: os.kill(os.getpid(), signal.SIGSEGV))
exhausts_memory = _after_the_check(lambda out: out.new_empty(1 << 50))
overflows = _after_the_check(lambda out: out.fill_(float("inf")))
fails_to_compile = _after_the_check(_fail_to_compile)
accesses_illegally = _after_the_check(_write_far_away)


def slow_to_launch(gate_up):
    time.sleep(0.005)
    return OPS["swiglu"].reference(gate_up)


def waits_for_the_gpu(gate_up):
    gate_up[0, 0].item()
    return OPS["swiglu"].reference(gate_up)
