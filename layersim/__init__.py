"""What is a faster kernel worth in the whole model?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from layersim.spec.errors import LayersimError
from layersim.spec.result import Result

if TYPE_CHECKING:
    from layersim.studies.analyze import analyze
    from layersim.studies.calibrate import calibrate
    from layersim.studies.compare import compare
    from layersim.studies.show import show
    from layersim.studies.simulate import simulate
    from layersim.studies.tune import tune
    from layersim.studies.verify import verify
    from layersim.sweeping import bench, sweep

__all__ = [
    "LayersimError",
    "Result",
    "analyze",
    "bench",
    "calibrate",
    "compare",
    "show",
    "simulate",
    "sweep",
    "tune",
    "verify",
]


def __getattr__(name: str) -> Any:
    """The studies load on first use, because they import torch."""
    if name in __all__:
        module = "sweeping" if name in ("bench", "sweep") else f"studies.{name}"
        return getattr(import_module(f"layersim.{module}"), name)
    raise AttributeError(f"module 'layersim' has no attribute {name!r}")
