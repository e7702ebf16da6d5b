"""Shows how far the autotuner's choice of tiles moves the last points of `sweep ssd`: `python scripts/ssd_tiles.py`.

Needs a GPU with mamba-ssm and fla. Forces each kernel's best candidates in turn, and prints the kernel's time while it
was tuned beside the whole op's time at the sweep's longest length. The winner is the first of each kernel.
"""

import gc
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner
from triton.testing import do_bench

from layersim.measure.workers.pool import NO_TUNING_CACHE
from layersim.ops import OPS
from layersim.ops.base import Sampler
from layersim.spec.scenarios.files import load_scenario
from layersim.studies.sweep.op_points import backend_and_shape

CANDIDATES = 6


def used_tuners() -> set[Any]:
    return {each for each in gc.get_objects() if issubclass(type(each), Autotuner) and each.cache}


def report(tuner: Any, call: Callable[[], object]) -> None:
    chosen, timings = dict(tuner.cache), getattr(tuner, "configs_timings", {})
    for config in sorted(timings, key=timings.__getitem__)[:CANDIDATES]:
        tuner.cache.update(dict.fromkeys(chosen, config))
        op_ms = do_bench(call, warmup=5, rep=25, return_mode="median")
        tile = f"{config.kwargs}, {config.num_warps} warps, {config.num_stages} stages"
        print(f"{timings[config][0] * 1000:9.1f} {op_ms:6.2f}  {tuner.base_fn.__name__} {tile}")
    tuner.cache.update(chosen)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this times Triton kernels on an NVIDIA GPU, and there is none here")
    os.environ.update(NO_TUNING_CACHE)
    torch.set_grad_enabled(False)
    points = (backend_and_shape(point.settings) for point in load_scenario("ssd").points(None))
    longest = {backend.name: (backend, shape) for backend, shape in sorted(points, key=lambda pair: pair[1].tokens)}
    for backend, shape in longest.values():
        earlier = used_tuners()
        call = partial(backend.run, *OPS["ssd"].sample(shape, Sampler(torch.device("cuda"), torch.bfloat16)))
        call()
        print(f"{backend.name}\nkernel us  op ms")
        for tuner in sorted(used_tuners() - earlier, key=lambda each: each.base_fn.__name__):
            report(tuner, call)


if __name__ == "__main__":
    main()
