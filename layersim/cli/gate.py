"""Decides whether `compare` exits with 1."""

import math
from collections.abc import Iterator

from layersim.spec.errors import LayersimError
from layersim.spec.results.comparison import Comparison


def parse_least_speedup(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        # Every speedup is close to 1, so `1.000` is not a thousand here, and `1,050` is no speedup.
        least = float(text.strip().lower().removesuffix("x"))
    except ValueError:
        least = math.nan
    if not 0 < least < math.inf:
        raise LayersimError(f"--fail-below {text}: write a speedup above 0, such as 1.02, or 0.99 to allow for noise")
    return least


def failures(comparison: Comparison, least: float | None) -> Iterator[str]:
    """The named variants that could not run, and those whose GPU speedup is below `least`."""
    # If the preset's own backends fail, the named variant becomes the baseline and has no speedup to check.
    failed = [variant for variant in comparison.variants if not variant.result] if least else comparison.failed
    yield from (f"{variant.name} failed: {variant.error}" for variant in failed)
    for variant, _ in comparison.ran[1:]:
        if least is not None and variant.speedup is not None and variant.speedup < least:
            yield (
                f"{variant.name} has a GPU speedup of {_shown(variant.speedup, least)} over {comparison.baseline}, "
                f"which is below --fail-below {least:.15g}"
            )


def hidden_passes(comparison: Comparison, least: float | None) -> Iterator[str]:
    """A note for each variant whose GPU speedup reaches `least` while its step or each of its GPUs gains less."""
    (_, baseline), *others = comparison.ran
    for variant, result in others:
        if (
            least
            and variant.speedup
            and (each := variant.speedup * baseline.gpus / result.gpus) < least <= variant.speedup
        ):
            yield (
                f"{variant.name} passes --fail-below with {result.gpus} GPUs against {baseline.gpus}, but its speedup "
                f"for each GPU is {_shown(each, least)}"
            )
        if least and variant.speedup and variant.step_speedup and variant.step_speedup < least <= variant.speedup:
            yield (
                f"{variant.name} passes --fail-below by its GPU speedup of {variant.speedup:.3f}x, but its "
                f"{'throughput' if result.serving else 'step'} speedup is {_shown(variant.step_speedup, least)}"
            )


def _shown(speedup: float, least: float) -> str:
    """Formats the speedup with enough digits to show that it is below `least`."""
    digits = next((digits for digits in range(3, 16) if round(speedup, digits) < least), 16)
    return f"{speedup:.{digits}f}x"
