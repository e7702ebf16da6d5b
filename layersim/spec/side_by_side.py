"""Runs that were made apart, and what stands in the way of comparing them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from layersim.spec.describing import describe_workload
from layersim.spec.errors import listing
from layersim.spec.result import Result

_CONDITIONS: dict[str, Callable[[Result], str | None]] = {
    "model": lambda result: f"{result.model} of {result.layers} layers",
    "workload": describe_workload,
    "gates": lambda result: result.gates,
    "routing": lambda result: result.routing,
    "card": lambda result: result.gpu,
    "source": lambda result: result.source,
}
"""What must be equal for a ratio of times to be a speedup. TP, dtype and backends are what people set out to vary."""
UNCHANGED = "No op has another backend, and no library another version."


@dataclass(frozen=True)
class SideBySide:
    runs: Mapping[str, Result]
    """By name. The first is the baseline."""

    @property
    def baseline(self) -> Result:
        return next(iter(self.runs.values()))

    def speedup(self, result: Result) -> float:
        return self.baseline.total_ms / result.total_ms

    @property
    def differences(self) -> dict[str, str]:
        """Each condition that is not the same for all, and who has which."""
        return dict(self._differences())

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(
            f"the runs differ in {condition}, so a speedup would mislead: {values}"
            for condition, values in self._differences()
        )

    @property
    def changes(self) -> dict[str, list[str | None]]:
        """Each op whose backend and each library whose version differs, with every run's value."""
        stacks = [_stack(result) for result in self.runs.values()]
        table = {key: [stack.get(key) for stack in stacks] for key in dict.fromkeys(chain(*stacks))}
        return {key: values for key, values in table.items() if len(set(values) - {None}) > 1}

    def _differences(self) -> Iterator[tuple[str, str]]:
        for condition, describe in _CONDITIONS.items():
            owners: dict[str, list[str]] = {}
            for name, result in self.runs.items():
                if value := describe(result):
                    owners.setdefault(value, []).append(name)
            if len(owners) > 1:
                yield condition, "; ".join(f"{value} ({listing(names, 'and')})" for value, names in owners.items())
            elif condition == "workload" and len({result.seqlens for result in self.runs.values()}) > 1:
                # A long list of lengths is described by its range, which two different lists can share.
                yield condition, "the lengths of their sequences are not the same"


def _stack(result: Result) -> dict[str, str]:
    """An op's blocks are named only where they have different backends."""
    blocks: dict[str, dict[str, set[str]]] = {}
    for row in result.ops:
        blocks.setdefault(row.op, {}).setdefault(row.backend, set()).add(row.block)
    stack = {}
    for op, backends in blocks.items():
        placed = (f"{name} in {listing(sorted(backends[name]), 'and')}" for name in sorted(backends))
        stack[f"{op} backend"] = "; ".join(placed if len(backends) > 1 else backends)
    return stack | {f"{library} version": version for library, version in sorted(result.versions.items())}
