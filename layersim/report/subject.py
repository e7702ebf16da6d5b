"""The line that says what a report is about."""

from collections.abc import Sequence

from layersim.report.facts import describe_split
from layersim.spec.results.descriptions import describe_workload
from layersim.spec.results.step import Result


def subject(results: Sequence[Result]) -> str:
    """The models, and as much of the step as all the results share."""
    models = ", ".join(dict.fromkeys(result.model for result in results))
    shared = [parts[0] for parts in zip(*map(_parts, results), strict=True) if parts[0] and len(set(parts)) == 1]
    return f"{models}: {', '.join(shared)}" if shared else models


def _parts(result: Result) -> tuple[str, ...]:
    return (
        describe_split(result),
        result.dtype,
        describe_workload(result),
        "checkpointed" if result.training and result.training.options.checkpoint else "",
    )
