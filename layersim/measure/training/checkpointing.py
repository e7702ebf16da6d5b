"""Runs a layer under activation checkpointing."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from layersim.blocks.context import BuildContext, Runner
from layersim.blocks.training.model import Around, Stream, directly
from layersim.measure.tensors import Arguments, tensors_in
from layersim.ops import Op
from layersim.planning.training.checkpointing import SelectivePolicy
from layersim.spec.request.training import Training

# A layer is recomputed to its end, so that the calls do not depend on what each backend saves.
checkpointed: Around = partial(checkpoint, use_reentrant=False, preserve_rng_state=False, early_stop=False)


def around_layers(options: Training, context: BuildContext) -> Around:
    return partial(_selectively, context) if options.selective else checkpointed if options.checkpoint else directly


def _selectively(context: BuildContext, layer: Callable[..., Stream], x: Tensor, residual: Tensor) -> Stream:
    """PyTorch's own selective checkpointing sees only ATen's operations, and not the libraries' kernels."""
    kept = deque[_KeptCall]()

    def run(*stream: Tensor) -> Stream:
        runner, context.runner = context.runner, _SelectiveRunner(context.runner, kept)
        try:
            return layer(*stream)
        finally:
            context.runner = runner

    return checkpointed(run, x, residual)


class _SelectiveRunner:
    """Serves one pass through a layer. The first pass fills `kept`, and the second empties it."""

    def __init__(self, runner: Runner, kept: "deque[_KeptCall]") -> None:
        self._runner, self._kept, self._again, self._policy = runner, kept, bool(kept), SelectivePolicy()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def __call__(self, block: str, op: Op, args: Arguments) -> Any:
        if not self._policy.keeps(op):
            return self._runner(block, op, args)
        if self._again:
            return self._kept.popleft().replay(args)
        self._kept.append(call := _KeptCall())
        return call.run(partial(self._runner, block, op), args)


class _KeptCall:
    """Keeps a call's results and what it saves, apart from its arguments, which the second pass supplies.

    A layer ends with a norm, whose backward pass starts that second pass before any kept call needs it.
    """

    def run(self, call: Callable[[Arguments], Any], args: Arguments) -> Any:
        # Autograd keeps the hooks alive, so they must hold no tensor.
        places = {(arg.untyped_storage()._cdata, arg.dtype): at for at, arg in tensors_in(args).items()}
        self._holes: list[tuple[list[Tensor], int, tuple[Any, ...]]] = []
        holes = self._holes

        def pack(tensor: Tensor) -> list[Tensor]:
            if (at := places.get((tensor.untyped_storage()._cdata, tensor.dtype))) is None:
                return [tensor.detach()]
            holes.append((hole := list[Tensor](), at, (tensor.shape, tensor.stride(), tensor.storage_offset())))
            return hole

        with saved_tensors_hooks(pack, lambda saved: saved[0]):
            result = call(args)
        self._result = tree_map_only(Tensor, lambda out: out.detach().requires_grad_(out.requires_grad), result)
        return result

    def replay(self, args: Arguments) -> Any:
        while self._holes:
            hole, at, view = self._holes.pop()
            hole.append(args[at].detach().as_strided(*view))
        return self._result
