"""The tiles of the decode kernels, by rules from runs on an H200. Adapters read them without importing Triton."""

from typing import NamedTuple

from layersim.kernels.launch import dividing, power_of_two

FEW_PRODUCTS = 4096
"""Up to this many results, a projection is fastest if each token reads the weights for itself."""
OWN_TOKENS = 16
"""With more tokens than this, cuBLAS is at least as fast at a projection that is not tiny."""
ROUTER_PARTS = 8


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


def cublas_wins(tokens: int, outputs: int, inputs: int) -> bool:
    """It also wins where there are few outputs for the inputs, because it splits the inputs over the GPU."""
    tiles_win = tokens <= OWN_TOKENS and outputs % 64 == 0 and 2 * outputs >= inputs
    return tokens > 1 and tokens * outputs > FEW_PRODUCTS and not tiles_win


def linear_tile(tokens: int, outputs: int, inputs: int, swiglu: bool = False) -> Tile:
    if (tokens == 1 and outputs * inputs < 2**27) or tokens * outputs <= FEW_PRODUCTS or outputs % 16:
        columns = dividing(inputs, 1024)
        if inputs >= 8192 or (tokens > 1 and tokens * outputs > 512):
            rows = 4096 // columns
        else:
            rows = 2048 // columns if columns < 1024 or swiglu else 1
        return Tile(1, dividing(outputs, rows), columns)
    columns = dividing(inputs, 128)
    return Tile(
        min(max(power_of_two(tokens), 16), 64), dividing(outputs, 64), columns, 4, min(inputs // columns + 1, 5)
    )


def router_tile(tokens: int, inputs: int) -> tuple[Tile, int]:
    """The tile, and the parts into which the inputs are split."""
    if tokens <= 4:
        return Tile(1, 1024 // dividing(inputs, 1024), dividing(inputs, 1024)), 1
    return Tile(16, 32, dividing(inputs // ROUTER_PARTS, 128), 4, 4), ROUTER_PARTS


def expert_tiles(tokens: int, top_k: int, experts: int, hidden: int, width: int) -> tuple[Tile, Tile]:
    """The tiles of both projections. The second reads whole rows."""
    columns = power_of_two(width)
    if tokens == 1 or 8 * tokens * top_k <= experts:
        step = dividing(hidden, 1024)
        return Tile(1, 2048 // step, step), Tile(1, max(2048 // columns, 4), columns)
    return Tile(16, 64, 128, 4, 4), Tile(16, min(max(8192 // columns, 16), 64), columns, 2, 3)


def attention_parts(groups: int) -> int:
    """How many programs share the keys of each of `groups` sequences and KV heads: two or three for each SM in all."""
    return min(max(264 // groups, 2 if groups <= 198 else 1), 128)
