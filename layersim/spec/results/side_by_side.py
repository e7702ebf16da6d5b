"""Saved runs that are reported together, and the differences that would make their speedups misleading."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain

from layersim.spec.errors import listing
from layersim.spec.results.comparison import Comparison, Variant
from layersim.spec.results.descriptions import describe_workload
from layersim.spec.results.step import Host, Result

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
    """The runs by name. The first is the baseline."""

    @property
    def comparison(self) -> Comparison:
        """If a run was saved without the host's time, all are compared by the GPU's time alone."""
        hosted = all(result.host for result in self.runs.values())
        runs = {name: result if hosted else replace(result, host=None) for name, result in self.runs.items()}
        first, baseline = next(iter(runs.items()))
        variants = (
            Variant(
                name,
                result,
                speedup=baseline.total_ms / result.total_ms,
                step_speedup=baseline.step_ms / result.step_ms if hosted else None,
                upper_bound=result.what_if is not None,
            )
            for name, result in runs.items()
        )
        return Comparison((), first, 0, tuple(variants))

    @property
    def ranks_layouts(self) -> bool:
        """Whether the runs are layouts of one workload. More replicas do more work, which a rate allows for."""
        replicas = SideBySide({name: _one_replica(result) for name, result in self.runs.items()})
        return self.comparison.of_layouts and not replicas.differences

    @property
    def differences(self) -> dict[str, str]:
        """Each condition that is not the same for all, and who has which."""
        return dict(self._differences())

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(
            f"the runs differ in {what}, so a speedup would mislead: {how}" for what, how in self._differences()
        )

    @property
    def changes(self) -> list[list[str]]:
        """A row for each backend, library version or setting that differs: its name, then every run's value."""
        stacks = [_stack(result) for result in self.runs.values()]
        rows = ([key, *(stack.get(key, "-") for stack in stacks)] for key in dict.fromkeys(chain(*stacks)))
        return [row for row in rows if len(set(row[1:]) - {"-"}) > 1]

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


def describe_host(host: Host) -> str:
    return f"{host.engine} at --host-us {host.launch_us:g}"


def _one_replica(result: Result) -> Result:
    trained = result.training
    return replace(result, training=trained and replace(trained, options=replace(trained.options, dp=1, fsdp=False)))


def _stack(result: Result) -> dict[str, str]:
    """An op's blocks are named only where they have different backends."""
    blocks: dict[str, dict[str, set[str]]] = {}
    for row in result.ops:
        blocks.setdefault(row.op, {}).setdefault(row.backend, set()).add(row.block)
    stack = {"TP": str(result.tp), "dtype": result.dtype, "host": describe_host(result.host) if result.host else "-"}
    for op, backends in blocks.items():
        placed = (f"{name} in {listing(sorted(backends[name]), 'and')}" for name in sorted(backends))
        stack[f"{op} backend"] = "; ".join(placed if len(backends) > 1 else backends)
    return stack | {f"{library} version": version for library, version in sorted(result.versions.items())}
