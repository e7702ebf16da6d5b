"""`compile`: torch.compile of a glue op's reference, with the token count left dynamic as engines leave it."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from layersim.backends.base import Library
from layersim.backends.limits import scaled_by
from layersim.backends.pytorch import FP8_TRAINING, scaled_product
from layersim.backends.tuning import TUNING_TOKENS, needing_gradients, run_both_passes
from layersim.ops import OPS, Op
from layersim.ops.fp8.training import Steps, backward_casts, forward_casts
from layersim.spec.models.precision import Scaling

LIBRARY = Library("compile", ("torch",), runs_on_cpu=True)


def _layout(arg: Any, per_token: bool) -> Hashable:
    """The properties of an argument that compiled code is specialised to."""
    if not isinstance(arg, Tensor):
        return arg
    return arg.shape[1:] if per_token else arg.shape, arg.stride(), arg.dtype, arg.device, arg.requires_grad


def _allow_recompiles() -> None:
    """Each set of fixed sizes is a recompile of the same function, and the limit is only 8."""
    import torch._dynamo

    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096


class Compiled:
    def __init__(self, op: Op) -> None:
        self.op = op
        self._tuned: set[Hashable] = set()
        self._function: Callable[..., Any] | None = None

    def __call__(self, *args: Any) -> Any:
        layout = tuple(_layout(arg, position in self.op.per_token) for position, arg in enumerate(args))
        if layout not in self._tuned:
            self._tune(args)
            self._tuned.add(layout)
        assert self._function is not None
        return self._function(*args)

    def _tune(self, args: tuple[Any, ...]) -> None:
        """Inductor picks tiles for the first size that it sees. A fixed size keeps times independent of order."""
        _allow_recompiles()
        self._function = self._function or torch.compile(self.op.reference, dynamic=False, fullgraph=True)
        positions = needing_gradients(args)
        probes = [arg.detach() if at in positions else arg for at, arg in enumerate(args)]
        for position in self.op.per_token:
            if (arg := probes[position]) is not None:
                size = (TUNING_TOKENS, *arg.shape[1:])
                probes[position] = arg.new_empty_strided(size, arg.stride()).copy_(arg[:1])
                torch._dynamo.mark_dynamic(probes[position], 0)
        run_both_passes(self._function, probes, positions)


@cache
def _for_exact_sizes(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(function, dynamic=False, fullgraph=True)

    def run(*args: Any) -> Any:
        _allow_recompiles()  # autograd's thread can have settings of its own
        return compiled(*args)

    return run


@LIBRARY.backend("linear_fp8_dynamic", "triton_", **FP8_TRAINING)
def compiled_casts(x: Tensor, weight: Tensor, bias: Tensor | None, scaling: Scaling) -> Tensor:
    """Compiles each pass once for each shape. A dynamic token count would make the transposes store single bytes."""
    steps = Steps(scaled_product, _for_exact_sizes(forward_casts), _for_exact_sizes(backward_casts))
    return steps.linear(x, weight, bias, scaling)


# Block scales are left to `quantize`, as vLLM leaves them.
FUSED_LIMITS = (scaled_by("row", "tensor"),)
OPTIONS = ("sigmoid", "groups", "kept_groups")

for _op in OPS.values():
    if _op.per_token or _op.fixed_rows:
        # Training gets a separate `Compiled`, because code compiled with gradients cannot run without them.
        _limits = FUSED_LIMITS if _op.fused else ()
        LIBRARY.backend(_op.name, "triton_", limits=_limits, options=OPTIONS, trains=Compiled(_op))(Compiled(_op))
