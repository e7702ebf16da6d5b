"""Feed-forward blocks: one network, or a mixture of them."""

from typing import Any

import torch
from torch import Tensor, nn

from layersim.blocks.base import Block, BuildContext
from layersim.blocks.fp8 import Fp8Matrix, QuantisedMatrix
from layersim.blocks.ranks.experts import ExpertExchange
from layersim.blocks.ranks.loads import forced_logits
from layersim.ops.batch import Batch
from layersim.spec.models.blocks import (
    ClampedMoeSpec,
    DenseSpec,
    ExpertsSpec,
    MlpSpec,
    MoeSpec,
    Relu2MlpSpec,
    Relu2MoeSpec,
    SigmoidMoeSpec,
    SigmoidRoutedSpec,
)

SIDE_STREAM_TOKENS = 256


class Mlp(Block):
    def __init__(self, context: BuildContext, name: str, spec: DenseSpec) -> None:
        super().__init__(context, name)
        hidden = context.config.hidden
        self.gate_up_proj = self.ops.matrix(2 * spec.width, hidden)
        self.down_proj = self.ops.matrix(hidden, spec.width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.ops.linear(self.ops.swiglu(self.ops.linear(x, self.gate_up_proj)), self.down_proj)


class GegluMlp(Mlp):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.ops.linear(self.ops.geglu(self.ops.linear(x, self.gate_up_proj)), self.down_proj)


class Relu2Mlp(Block):
    def __init__(self, context: BuildContext, name: str, spec: Relu2MlpSpec) -> None:
        super().__init__(context, name)
        self.up_proj = self.ops.matrix(spec.width, context.config.hidden)
        self.down_proj = self.ops.matrix(context.config.hidden, spec.width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.ops.linear(self.ops.relu2(self.ops.linear(x, self.up_proj)), self.down_proj)

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        if isinstance(self.down_proj, Tensor):
            centre_rows(self.down_proj)


class Routed(Block):
    # As in vLLM, the shared expert and the routed experts each quantise the input themselves.
    reads = "plain"
    down_proj: Any

    def __init__(self, context: BuildContext, name: str, spec: ExpertsSpec) -> None:
        super().__init__(context, name)
        self.spec, self.held = spec, context.rank.experts(spec)
        self.router = context.parameter(spec.experts, context.config.hidden)
        spread = context.rank.parallelism.expert_ranks > 1
        self.exchange = ExpertExchange(context, self.ops, spec) if spread else None

    def routed_weights(self) -> list[Tensor | QuantisedMatrix]:
        names = "gate_up_proj", "up_proj", "down_proj", "gate_up_bias", "down_bias"
        return [getattr(self, name) for name in names if hasattr(self, name)]

    def route(self, logits: Tensor) -> tuple[Tensor, Any]:
        """The weights and the ids of each token's experts."""
        return self.ops.route(logits, self.spec.top_k, self.spec.renormalize)

    def experts(self, x: Any, *routing: Any) -> Tensor:
        """Runs the held experts. `routing` has the last arguments of their op."""
        return self.ops.moe(x, self.gate_up_proj, self.down_proj, *routing)

    def routed(self, x: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        weights, ids = self.route(logits)
        if self.exchange is None:
            return self.experts(x, weights, ids, self.held.start, self.spec.experts)
        rows = self.ops.operand(x) if isinstance(self.down_proj, Fp8Matrix) else x
        return self.exchange(self.experts, rows, weights, ids, batch)

    def summed(self, routed: Tensor) -> Tensor:
        """The output of a block without a shared expert."""
        return routed.squeeze(1) if self.exchange and self.exchange.gathered else self.ops.moe_sum(routed, None, None)

    def shared_output(self, x: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def decode(self, x: Tensor, batch: Batch) -> Tensor:
        """As in vLLM, the shared expert of a small step overlaps with the routed ones."""
        parts = lambda: self.shared_output(x, batch), lambda: self.routed(x, self.logits(x, batch), batch)
        shared, routed = self.context.concurrently(*parts) if len(x) <= SIDE_STREAM_TOKENS else (f() for f in parts)
        return self.ops.moe_add(routed, shared)

    def logits(self, x: Tensor, batch: Batch) -> Tensor:
        return self.steered(self.ops.linear(x, self.router), batch)

    def steered(self, logits: Tensor, batch: Batch) -> Tensor:
        """The router's logits, or prepared ones that force the routing asked for at no cost in the step."""
        routing = self.context.values.routing
        if routing == "random" or logits.is_meta:
            return logits
        top_k, held = self.spec.top_k, len(self.held)
        forced = batch.memo((routing, self.spec), lambda: forced_logits(routing, logits, top_k, held))
        return _InPlaceOf.apply(logits, forced) if logits.requires_grad else forced


class _InPlaceOf(torch.autograd.Function):
    """Forced logits whose gradient goes to the router's, so that its backward pass and its update still run."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, forced: Tensor) -> Tensor:
        return forced.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class MixtureOfExperts(Routed):
    def __init__(self, context: BuildContext, name: str, spec: MoeSpec) -> None:
        super().__init__(context, name, spec)
        hidden = context.config.hidden
        self.gate_up_proj = self.ops.matrix(len(self.held), 2 * spec.width, hidden)
        self.down_proj = self.ops.matrix(len(self.held), hidden, spec.width)
        self.shared = Mlp(context, name, MlpSpec(width=spec.shared_width)) if spec.shared_width else None
        self.shared_gate = context.parameter(1, hidden) if spec.shared_width else None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        ops = self.ops
        if batch.decodes and self.shared is not None:
            return self.decode(x, batch)
        logits = self.logits(x, batch)
        if self.shared is None:
            return self.summed(self.routed(x, logits, batch))
        shared, shared_gate = self.shared(x, batch), ops.linear(x, self.shared_gate)
        return ops.moe_sum(self.routed(x, logits, batch), shared, shared_gate)

    def shared_output(self, x: Tensor, batch: Batch) -> Tensor:
        assert self.shared is not None
        return self.ops.shared_gate(self.shared(x, batch), self.ops.linear(x, self.shared_gate))


class ClampedExperts(Routed):
    def __init__(self, context: BuildContext, name: str, spec: ClampedMoeSpec) -> None:
        super().__init__(context, name, spec)
        held, hidden = len(self.held), context.config.hidden
        self.router_bias = context.parameter(spec.experts)
        self.gate_up_proj = self.ops.matrix(held, 2 * spec.width, hidden)
        self.down_proj = self.ops.matrix(held, hidden, spec.width)
        # Ranks that split an expert each hold a share of its second bias, which the all-reduce sums.
        self.gate_up_bias, self.down_bias = context.parameter(held, 2 * spec.width), context.parameter(held, hidden)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        logits = self.steered(self.ops.linear(x, self.router, self.router_bias), batch)
        return self.summed(self.routed(x, logits, batch))

    def experts(self, x: Any, *routing: Any) -> Tensor:
        return self.ops.moe_clamped(x, self.gate_up_proj, self.down_proj, *routing, self.gate_up_bias, self.down_bias)


class SigmoidRouted(Routed):
    spec: SigmoidRoutedSpec
    shared: Block | None

    def __init__(self, context: BuildContext, name: str, spec: SigmoidRoutedSpec) -> None:
        super().__init__(context, name, spec)
        self.choice_bias = nn.Buffer(context.empty(spec.experts, dtype=torch.float32))
        if spec.fp32_router:
            self.router = context.parameter(*self.router.shape, dtype=torch.float32)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if batch.decodes and self.shared is not None:
            return self.decode(x, batch)
        ops, routed = self.ops, self.routed(x, self.logits(x, batch), batch)
        return self.summed(routed) if self.shared is None else ops.moe_add(routed, self.shared(x, batch))

    def logits(self, x: Tensor, batch: Batch) -> Tensor:
        project = self.ops.linear_fp32 if self.spec.fp32_router else self.ops.linear
        return self.steered(project(x, self.router), batch)

    def route(self, logits: Tensor) -> tuple[Tensor, Any]:
        spec = self.spec
        groups = (spec.groups, spec.kept_groups) if spec.groups > 1 else ()
        return self.ops.route_sigmoid(
            logits, self.choice_bias, spec.top_k, spec.renormalize, spec.routed_scale, *groups
        )

    def shared_output(self, x: Tensor, batch: Batch) -> Tensor:
        assert self.shared is not None
        return self.shared(x, batch)

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        self.choice_bias.zero_()


class SigmoidExperts(SigmoidRouted):
    def __init__(self, context: BuildContext, name: str, spec: SigmoidMoeSpec) -> None:
        super().__init__(context, name, spec)
        hidden = context.config.hidden
        self.gate_up_proj = self.ops.matrix(len(self.held), 2 * spec.width, hidden)
        self.down_proj = self.ops.matrix(len(self.held), hidden, spec.width)
        self.shared = Mlp(context, name, MlpSpec(width=spec.shared_width)) if spec.shared_width else None


class Relu2Experts(SigmoidRouted):
    def __init__(self, context: BuildContext, name: str, spec: Relu2MoeSpec) -> None:
        super().__init__(context, name, spec)
        hidden = context.config.hidden
        self.up_proj = context.parameter(len(self.held), spec.width, hidden)
        self.down_proj = context.parameter(len(self.held), hidden, spec.width)
        self.shared = Relu2Mlp(context, name, Relu2MlpSpec(width=spec.shared_width)) if spec.shared_width else None

    def experts(self, x: Any, *routing: Any) -> Tensor:
        return self.ops.moe_relu2(x, self.up_proj, self.down_proj, *routing)

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        centre_rows(self.down_proj)


def centre_rows(down: Tensor) -> None:
    """A squared ReLU is never negative, so random rows would add one vector to every token and skew later routing."""
    down.sub_(down.mean(-1, keepdim=True))
