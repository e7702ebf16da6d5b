"""The tiles of the decode kernels, by rules from runs on an H200. Adapters read them without importing Triton."""

from typing import NamedTuple

from layersim.kernels.launch import dividing, power_of_two


class Tile(NamedTuple):
    """One program's tokens and rows of the weights, and the columns that it reads at a time."""

    tokens: int
    """With 1, the products run on the ordinary cores. Otherwise they run on the tensor cores."""
    rows: int
    columns: int
    warps: int = 4
    stages: int = 1

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def linear_tile(tokens: int, outputs: int, inputs: int, swiglu: bool = False) -> Tile:
    if tokens == 1 or tokens * outputs <= 2048 or outputs % 16:
        return Tile(1, dividing(outputs, 2 if outputs <= 1024 else 4), dividing(inputs, 1024))
    return Tile(min(max(power_of_two(tokens), 16), 32), dividing(outputs, 32), dividing(inputs, 256), 4, 4)


def router_tile(tokens: int, experts: int, inputs: int) -> tuple[Tile, int]:
    """The tile, and the parts into which the inputs are split."""
    if tokens <= 4:
        return Tile(1, 2, dividing(inputs, 1024)), 1
    return Tile(16, 32, dividing(inputs // 8, 128), 4, 4), 8


def expert_tiles(tokens: int, hidden: int, width: int) -> tuple[Tile, Tile]:
    if tokens <= 4:
        return Tile(1, 4, dividing(hidden, 1024)), Tile(1, min(8192 // power_of_two(width), 64), power_of_two(width))
    columns = power_of_two(width)
    return Tile(16, 64, dividing(hidden, 128), 4, 4), Tile(16, min(16384 // columns, 64), columns, 4, 3)


def attention_tile(groups: int) -> tuple[int, int, int, int]:
    """The parts of each of `groups` sequences and KV heads, the keys in a block, the warps and the stages."""
    return min(max(256 // groups, 1), 64), 32, 4, 3
