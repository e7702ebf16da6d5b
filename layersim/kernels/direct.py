"""A cheaper launch, for kernels of two microseconds: Triton's own dispatch takes several times as long."""

from typing import Any

from torch import Tensor


class Direct:
    """For a kernel whose parameters are tensors of fixed dtypes, then numbers that it is not specialised on, then
    constants. What it compiles to then depends only on the constants and on which tensors are aligned.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._compiled = kernel, dict[tuple[Any, ...], Any]()

    def __call__(
        self,
        grid: tuple[int, int, int],
        tensors: tuple[Tensor | None, ...],
        numbers: tuple[float, ...],
        constants: tuple[Any, ...],
        warps: int,
        device: int,
    ) -> None:
        key = constants, warps, device, *[None if tensor is None else tensor.data_ptr() & 15 for tensor in tensors]
        if (compiled := self._compiled.get(key)) is not None:
            compiled[grid](*tensors, *numbers, *constants)
        else:
            self._compiled[key] = self._kernel[grid](*tensors, *numbers, *constants, num_warps=warps)
