"""Our kernels for routed experts."""

from typing import Any

from torch import Tensor

from layersim.backends.limits import at_most, multiple_of, offsets_fit
from layersim.backends.triton.library import LIBRARY


@LIBRARY.backend(
    "moe",
    "layersim_experts_up",
    # Addresses are 64 bits wide in all our kernels, but the sort numbers the tokens' choices in 32.
    limits=(
        multiple_of("hidden", 64),
        multiple_of("width", 64),
        at_most("held", 1023),
        offsets_fit(lambda s: s["top_k"]),
    ),
    generations=(9,),
    sensitive=True,
)
def experts(*args: Any) -> Tensor:
    from layersim.kernels.experts import experts

    return experts(*args)
