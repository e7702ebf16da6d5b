"""Small models in training, and a stand-in for the one kernel of the reference runs that a CPU lacks."""

import torch

from layersim.backends import backends_for
from layersim.blocks.base import BuildContext
from layersim.blocks.training.cacheless import CachelessOps
from layersim.blocks.training.model import TrainedModel, directly
from layersim.spec.request.training import Training
from layersim.spec.request.values import Values
from tests.ops.compare import CPU


class SavesAsFla(torch.autograd.Function):
    """Makes and saves what fla 0.6.2's `ChunkGatedDeltaRuleFunction` does with its L2 norm, and computes nothing."""

    @staticmethod
    def forward(ctx, *inputs):
        q, k, v, log_decay, beta = (x.contiguous() for x in inputs)
        inverse_norms = (q.new_zeros(q.shape[:3], dtype=torch.float32) for _ in range(2))
        solved = k.new_zeros(*beta.shape, 64)
        ctx.save_for_backward(q.clone(), k.clone(), v, log_decay.clone(), beta, solved, *inverse_norms)
        return v.clone()

    @staticmethod
    def backward(ctx, gradient):
        return tuple(x.clone() for x in ctx.saved_tensors[:5])


def adapter(op, name="torch", stand_in=False):
    if stand_in and op.name == "row_gdn":
        return lambda *args: SavesAsFla.apply(*args[:5])
    known = backends_for(op.name)
    return known.get(name, known["torch"]).runner(training=True) if known else op.reference


def trainee(rank, name="torch", dtype=torch.float32, stand_in=False, routing="random", **options):
    def runner(block, op, args):
        return adapter(op, name, stand_in)(*args)

    context = BuildContext(rank, CPU, dtype, Values(routing=routing), runner, ops=CachelessOps)
    with torch.no_grad():
        return TrainedModel(context, rank.config.layer_list(), Training(**options)).initialise()


def gradients(model, sequences, around=directly):
    [(_, batch)] = model.prepare(tuple(map(len, sequences)))
    model.zero_grad()
    with torch.enable_grad():
        loss = model(torch.cat(sequences), batch, around)
        loss.backward()
    return loss.detach(), {name: weight.grad.clone() for name, weight in model.named_parameters()}


def error(ours, expected):
    return float((ours.float() - expected.float()).norm() / expected.float().norm())
