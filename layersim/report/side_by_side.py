"""Saved runs that are reported together, and the differences that would make their speedups misleading."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import chain

from layersim.report.comparison import host_remarks, variant_table
from layersim.report.detail import SMALL_SHARE, Detail
from layersim.report.facts import op_times
from layersim.report.modes import common_mode, common_unit
from layersim.report.modes.base import describe_host
from layersim.report.text import Table, grouped
from layersim.spec.errors import listing
from layersim.spec.results.comparison import Comparison, Variant
from layersim.spec.results.step import OpRow, Result

_CONDITIONS: dict[str, Callable[[Result], str | None]] = {
    "model": lambda result: f"{result.model} of {result.layers} layers",
    "workload": Result.describe_workload,
    "gates": lambda result: result.gates,
    "routing": lambda result: result.routing,
    "card": lambda result: result.gpu,
    "source": lambda result: result.source,
}
"""These must be equal for a ratio of times to be a speedup. TP, dtype and backends are meant to differ."""
UNCHANGED = "No op has another backend, and no library another version."
APART = "the runs were made apart, so small differences may be noise"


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
        mode = common_mode(runs.values())

        def variant(name: str, result: Result) -> Variant:
            gpu, step = mode(result).speedups(baseline)
            bound = bool(result.what_if and result.what_if.upper_bound)
            return Variant(name, result, speedup=gpu, step_speedup=step if hosted else None, upper_bound=bound)

        return Comparison((), first, 0, tuple(map(variant, runs, runs.values())))

    @property
    def ranks_layouts(self) -> bool:
        """Whether the runs are layouts of one workload. Their replicas may differ, since layouts are ranked by rate."""
        replicas = SideBySide({name: _one_replica(result) for name, result in self.runs.items()})
        return self.comparison.compares_layouts and not replicas.differences

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(
            f"the runs differ in {what}, so a speedup would mislead: {how}" for what, how in self.differences.items()
        )

    @property
    def changes(self) -> list[list[str]]:
        """A row for each backend, library version or setting that differs: its name, then every run's value."""
        setups = [_software(result) for result in self.runs.values()]
        rows = ([key, *(setup.get(key, "-") for setup in setups)] for key in dict.fromkeys(chain(*setups)))
        return [row for row in rows if len(set(row[1:]) - {"-"}) > 1]

    @property
    def differences(self) -> dict[str, str]:
        """Each condition in which the runs differ, with its values and the runs that have them."""
        found = {}
        for condition, describe in _CONDITIONS.items():
            owners = grouped((value, name) for name, result in self.runs.items() if (value := describe(result)))
            if len(owners) > 1:
                found[condition] = "; ".join(f"{value} ({listing(names, 'and')})" for value, names in owners.items())
            elif condition == "workload" and len({result.seqlens for result in self.runs.values()}) > 1:
                # A long list of lengths is described by its range, which two different lists can share.
                found[condition] = "the lengths of their sequences are not the same"
        return found

    @property
    def table(self) -> Table:
        """The ratio of two runs' times is called a speedup only if they did the same work."""
        ratio = common_mode(self.runs.values()).ratio_name if self.differences else "speedup"
        headers, rows = variant_table(self.comparison, ratio)
        return ("run", *headers[1:]), rows

    def op_rows(self, detail: Detail) -> list[list[str]]:
        """Each op's time in each run. The ops that are small in every run, and keep their backend, share a row."""
        results, changed = list(self.runs.values()), {row[0] for row in self.changes}
        times, unit = op_times(results), common_unit(results)

        def is_small(op: str) -> bool:
            pairs = zip(times[op], results, strict=True)
            return f"{op} backend" not in changed and all((ms or 0) < SMALL_SHARE * run.total_ms for ms, run in pairs)

        if detail.folds and len(small := list(filter(is_small, times))) > 1:
            columns = zip(*(times.pop(op) for op in small), strict=True)
            times[f"{len(small)} others"] = [sum(filter(None, column)) for column in columns]
        return [[op, *("-" if ms is None else unit.format(ms) for ms in own)] for op, own in times.items()]

    @property
    def host_remarks(self) -> list[str]:
        return [] if self.differences else list(host_remarks(self.comparison))


def _one_replica(result: Result) -> Result:
    trained = result.training
    trained = trained and replace(trained, options=replace(trained.options, dp=1, fsdp=False))
    return replace(result, training=trained, dp=1)


def _software(result: Result) -> dict[str, str]:
    """The settings, backends and versions of a run."""
    setup = {"TP": str(result.tp), "dtype": result.dtype, "host": describe_host(result.host) if result.host else "-"}
    setup |= {"PP": str(result.parallelism.pp), "CP": str(result.cp), "all2all": result.all2all or "none"}
    setup["expert ranks"] = str(result.tp if result.ep else result.expert_ranks)
    setup["KV cache"] = result.kv_dtype
    for op, rows in grouped((row.op, row) for row in result.ops).items():
        setup[f"{op} backend"] = _describe_backends(rows)
    return setup | {f"{library} version": version for library, version in sorted(result.versions.items())}


def _describe_backends(rows: list[OpRow]) -> str:
    """Names the phases of an op whose backends differ by phase, or else the blocks, if they differ at all."""
    by_phase = len({(row.phase, row.backend) for row in rows}) == len({row.phase for row in rows})
    backends = grouped(sorted({(row.backend, row.phase if by_phase else row.block) for row in rows}))
    placed = (f"{name} in {listing(places, 'and')}" for name, places in backends.items())
    return "; ".join(placed if len(backends) > 1 else backends)
