"""The sentence at the top of a page."""

from layersim.report.facts import compared_ops, op_times
from layersim.report.text import format_ms, format_share, gpu_name
from layersim.spec.comparison import Comparison, Variant
from layersim.spec.errors import listing
from layersim.spec.result import Result
from layersim.spec.side_by_side import SideBySide


def result_answer(result: Result) -> str:
    total = format_ms(result.total_ms)
    if what_if := result.what_if:
        assumed = listing((f"{op} at {gain}" for op, gain in what_if.ops.items()), "and")
        change = f"{what_if.speedup:.3f}x as fast ({format_ms(what_if.baseline_total_ms)} to {total} ms)"
        return f"With {assumed}, the step would be at best {change}, {_how(result)}."
    op, (op_ms,) = next(iter(op_times([result]).items()))
    largest = f"the largest part is {op}, with {format_share(op_ms or 0, result.total_ms)}"
    if control := result.control:
        rate = f" ({control.hz:,.1f} Hz with CUDA graphs)" if control.hz else ""
        return f"One call takes {total} ms of compute{rate}, {_how(result)}; {largest}."
    return f"The step takes {total} ms ({result.tokens_per_s:,.0f} tokens/s), {_how(result)}; {largest}."


def best_rival(comparison: Comparison) -> Variant | None:
    """The fastest variant beside the baseline. One that does not fit the card, or is only assumed, comes last."""
    rivals = [variant for variant in comparison.variants if variant.result][1:]
    return max(rivals, key=lambda v: (_fits(v), not v.upper_bound, v.speedup), default=None)


def comparison_answer(comparison: Comparison) -> str:
    baseline = next(variant for variant in comparison.variants if variant.result)
    best = best_rival(comparison)
    assert baseline.result
    if not (best and best.result and best.speedup):
        return f"Only {baseline.name} could run: {format_ms(baseline.result.total_ms)} ms, {_how(baseline.result)}."
    ops = compared_ops(comparison, "the compared ops")
    kernel = f"{ops} {best.op_speedup:.2f}x as fast and " if best.op_speedup else ""
    times = f"{format_ms(baseline.result.total_ms)} to {format_ms(best.result.total_ms)} ms"
    model = f"the whole step {'at best ' * best.upper_bound}{best.speedup:.3f}x as fast ({times})"
    caveats = {"; that is a tie": best.tie, "; it does not fit the card": not _fits(best)}
    ending = f", {_how(best.result)}{''.join(text for text, applies in caveats.items() if applies)}."
    if best.upper_bound:
        return f"Against {baseline.name}, {best.name.removeprefix('what if ')} would make {kernel}{model}{ending}"
    if best.speedup < 1 and not best.tie:
        nothing = "Nothing" if all(map(_fits, comparison.variants)) else "Nothing that fits"
        return f"{nothing} beats {baseline.name}: {best.name} makes {kernel}{model}{ending}"
    return f"Against {baseline.name}, {best.name} makes {kernel}{model}{ending}"


def side_by_side_answer(side_by_side: SideBySide) -> str:
    (first, baseline), *others = side_by_side.runs.items()
    if differences := side_by_side.differences:
        times = sorted(result.total_ms for result in side_by_side.runs.values())
        return (
            f"These runs take from {format_ms(times[0])} to {format_ms(times[-1])} ms, but differ in "
            f"{listing(differences, 'and')}, so the ratio of their times is no speedup."
        )
    name, best = min(others, key=lambda run: run[1].total_ms)
    speedup = f"{'at best ' if best.what_if else ''}{side_by_side.speedup(best):.3f}x"
    change = f"{format_ms(baseline.total_ms)} to {format_ms(best.total_ms)} ms"
    return f"Against {first}, the step of {name} is {speedup} as fast ({change}), {_how(best)}."


def _fits(variant: Variant) -> bool:
    return variant.result is None or variant.result.fits is not False


def _how(result: Result) -> str:
    return f"{'estimated for' if result.source == 'estimated' else 'measured on'} {gpu_name(result.gpu)}"
