"""Backends that are right going forward."""

import torch

from layersim.backends.shared import refuse_gradients
from layersim.ops.gdn import Gdn


def gdn_without_betas_gradient(q, k, v, log_decay, beta, state, batch):
    return Gdn.reference(q, k, v, log_decay, beta.detach(), state, batch)


def gdn_that_fails_under_strong_decay(q, k, v, log_decay, beta, state, batch):
    if log_decay.requires_grad:
        log_decay = log_decay.clone()
        log_decay.register_hook(lambda gradient: torch.where(log_decay < -4, 100 * gradient, gradient))
    return Gdn.reference(q, k, v, log_decay, beta, state, batch)


def gdn_that_refuses_a_backward_pass(*args):
    refuse_gradients("this version has no backward pass", *args)
    return Gdn.reference(*args)
