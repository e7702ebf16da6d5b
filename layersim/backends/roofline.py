"""The least work that one call of a step needs, and the time that a card's peaks allow for it."""

from dataclasses import dataclass

from layersim.backends.base import Backend
from layersim.backends.plugins import is_plugin
from layersim.ops import OPS
from layersim.spec.calls import Call, Shape
from layersim.spec.cards import Card
from layersim.spec.request.training import BACKWARD
from layersim.spec.request.values import Values


@dataclass(frozen=True)
class Work:
    flops: float
    moved_bytes: float
    ms: float
    """0 on a CPU."""


def least_work(call: Call, backend: Backend, values: Values, card: Card) -> Work:
    """A backward call makes two products for each one of the forward call, unless an operand is frozen."""
    op, backward = OPS[call.op], call.phase == BACKWARD
    passes = ((3, 0) if call.phase and backend.early_gradients else (1, op.backward_products(call.shape)))[backward]
    flops, moved = passes * op.flops(call.shape), bool(passes) * op.least_bytes(call.shape, values, backward)
    # Inside a layer, the op before may have left the activations in the L2 cache.
    cold = op.reads_weights or op.reads_cache
    ms = 0.0 if card.is_cpu else card.roofline_ms(passes * op.arithmetic(call.shape), moved, cached=not cold)
    return Work(flops, moved, ms)


def gradients_are_views(backend: Backend, shape: Shape) -> bool:
    """Whether the backward pass only hands on views, as a sum's does. It launches no kernel, so it has no sample."""
    return not (is_plugin(backend) or OPS[backend.op].least_bytes(shape, Values(), backward=True))


def launches_nothing(call: Call, backend: Backend) -> bool:
    return call.phase == BACKWARD and gradients_are_views(backend, call.shape)
