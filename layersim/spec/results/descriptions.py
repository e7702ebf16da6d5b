"""The work that a result timed, in words."""

from layersim.spec.request.workload import describe_seqlens
from layersim.spec.results.step import Result


def describe_work(result: Result) -> str:
    """For a headline, with how a training step is organised."""
    return ", ".join([_inputs(result), *(result.training.options.describe() if result.training else [])])


def describe_workload(result: Result) -> str:
    """All that two steps must share to have done the same work."""
    chunks = f" in chunks of {result.chunk:,}" if result.chunk else ""
    options = result.training_options
    counts = {"micro-batches": options.accumulate, "replicas": options.dp}
    return _inputs(result) + chunks + "".join(f", {count:,} {of}" for of, count in counts.items() if count > 1)


def _inputs(result: Result) -> str:
    if control := result.control:
        views, steps = (f"{n} {of}{'s' * (n != 1)}" for n, of in ((control.views, "view"), (control.steps, "step")))
        return f"{views}, a prefix of {sum(result.seqlens):,} tokens, {steps}"
    return f"{'training on' if result.training else f'{result.mode} of'} {describe_seqlens(result.seqlens)}"
