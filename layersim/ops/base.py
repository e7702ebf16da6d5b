"""What every op provides."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from layersim.ops.batch import Batch, Layout
from layersim.spec.calls import Shape
from layersim.spec.cards import Card
from layersim.spec.request.values import Values
from layersim.spec.request.workload import Piece

BF16, FP32 = 2, 4


class Sampler:
    """Seeded inputs. Two samplers with equal arguments give equal, separate tensors."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *size: int, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.empty(size, device=self.device, dtype=dtype or self.dtype)
        return values.normal_(0, std, generator=self.generator)

    def uniform(self, *size: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        return torch.empty(size, device=self.device).uniform_(low, high, generator=self.generator)

    def batch(self, shape: Shape, row_is_sequence: bool = False) -> Batch:
        """`row_is_sequence` is for ops with one row for each sequence, whose shapes count those as tokens."""
        lengths = shape.lengths or ((1,) * shape.tokens if row_is_sequence else (shape.tokens,))
        prefixes = shape.prefixes or (0,) * len(lengths)
        pieces = tuple(Piece(i, *piece) for i, piece in enumerate(zip(prefixes, lengths, strict=True)))
        return Batch(pieces, Layout(tuple(p.prefix + p.length for p in pieces)), self.device)


class Op:
    """A contract between blocks and backends. `reference`, `shape` and `outputs` take the op's arguments."""

    name: ClassVar[str]
    reference: Callable[..., Any]
    """The op in plain PyTorch. Its docstring is the contract."""
    shape: Callable[..., Shape]
    outputs: Callable[..., Any]
    """The results as uninitialised tensors, for walking a model without arithmetic."""
    options: ClassVar[Mapping[str, int]] = {}
    """Sizes and switches with their defaults. A shape leaves out those at the default, so older samples stay valid."""
    updates: ClassVar[tuple[int, ...]] = ()
    """Positions of the arguments that the op must update in place."""
    consumes: ClassVar[tuple[int, ...]] = ()
    """Positions of the arguments that a backend may overwrite."""
    per_token: ClassVar[tuple[int, ...]] = ()
    """For glue that `torch.compile` can take: positions of the arguments with a row for each token."""
    tables: ClassVar[tuple[int, ...]] = ()
    """Positions of the tensors, other than parameters, that are built once and only read."""
    sequential: ClassVar[bool] = False
    """Whether the result depends on where sequences start."""
    variant_of: ClassVar[str] = ""
    """The op that users know this one as, if it only has other arguments: `linear`, for the FP8 GEMM."""
    fused: ClassVar[bool] = False
    """Whether it is that op and the next step, mostly `quantize`, in one. They run apart if a backend lacks it."""
    fp8_math: ClassVar[bool] = False
    """Whether its FLOPs run at twice the card's bf16 rate."""
    reads_weights: ClassVar[bool] = False
    """Whether its time depends on matrices that a real step never finds in the L2 cache."""
    tolerance: ClassVar[float] = 0.01
    """The error that a backend may have, relative to the whole result's norm. Rounding to bf16 alone gives 0.002."""

    @property
    def family(self) -> str:
        return self.variant_of or self.name

    def dtype(self, shape: Shape) -> str:
        """Calls of different dtypes run different kernels, so estimates keep them apart."""
        return "bf16"

    def roofline_ms(self, shape: Shape, card: Card) -> float:
        return card.roofline_ms(self.flops(shape) / (1 + self.fp8_math), self.bytes(shape))

    def least_bytes(self, shape: Shape, values: Values, backward: bool) -> float:
        """What a call in a step cannot avoid moving. A backward call moves the same tensors' gradients."""
        return self.bytes(shape)

    def sizes(self, shape: Shape) -> dict[str, int]:
        """The shape's fixed sizes, followed by all of `options`."""
        return {name: size for name, size in shape.dims if name not in self.options} | {
            name: shape.get(name, default) for name, default in self.options.items()
        }

    def setting(self, values: Values) -> str:
        """The choice among `values` that this op's time can depend on."""
        return ""

    def flops(self, shape: Shape) -> float:
        """Matrix arithmetic that no backend can avoid."""
        return 0.0

    def bytes(self, shape: Shape) -> float:
        """Each input read once and each output written once."""
        raise NotImplementedError

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        """For estimates: what a kernel's time may grow with, besides its FLOPs and bytes."""
        return ()

    def footprint(self, shape: Shape) -> tuple[float, ...]:
        """For estimates: the terms that a backend's scratch and saved memory are sums of."""
        return (self.bytes(shape),)

    def place(self, shape: Shape) -> tuple[float, ...]:
        """For estimates: the sizes of the workload that efficiency varies with, each above 0."""
        return (shape.tokens, len(shape.lengths)) if shape.lengths else (shape.tokens,)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        """Arguments laid out as the block passes them, with values that expose mistakes.

        Raises ValueError for sizes that do not go together, which `bench` can be given.
        """
        raise NotImplementedError

    def comparable(self, args: tuple[Any, ...], result: Any) -> tuple[Tensor | None, ...]:
        """The results in a form on which all correct backends agree."""
        results = result if isinstance(result, tuple | list) else (result,)
        return (*results, *(args[position] for position in self.updates))


def require_multiple(shape: Shape, dim: str, of: str) -> None:
    if shape[dim] % shape[of]:
        raise ValueError(f"{dim} {shape[dim]} is no multiple of {of} {shape[of]}")


def require_at_most(shape: Shape, dim: str, most: str) -> None:
    if shape[dim] > shape[most]:
        raise ValueError(f"{dim} {shape[dim]} is more than {most} {shape[most]}")


def empty(like: Tensor, *size: int, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous, and by default of `like`'s size. `empty_like` on meta tensors would import Dynamo."""
    return torch.empty(size or like.shape, device=like.device, dtype=dtype or like.dtype)
