"""A request made concrete: its calls, its card and its backends."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from layersim.backends import find_backend
from layersim.backends.selection import Choice, Obstacle, checked_names, not_installed, select
from layersim.blocks.plan import Plan
from layersim.estimate import links, store
from layersim.estimate.estimator import Estimator, estimator_of
from layersim.ops import OPS
from layersim.spec.cards import Card, card_key
from layersim.spec.errors import LayersimError, listing
from layersim.spec.fp8_sizes import padding_notes
from layersim.spec.presets import load_preset
from layersim.spec.request import Request
from layersim.spec.result import Control, Load, OpRow, Result
from layersim.spec.vla import VlaConfig
from layersim.studies import rows, what_if
from layersim.studies.planning import default_preset, plan_for

DEFAULT_GPU = "h200"


def obstacle_for(request: Request, estimator: Estimator | None) -> Obstacle:
    return partial(estimator.why_not, values=request.values) if estimator else not_installed


@dataclass(frozen=True)
class Setup:
    request: Request
    plan: Plan
    card: Card
    preset: str
    choice: Choice
    warnings: tuple[str, ...]
    estimator: Estimator | None
    """None if the step is to be measured."""

    @property
    def obstacle(self) -> Obstacle:
        return obstacle_for(self.request, self.estimator)

    def result(
        self,
        compute: Iterable[OpRow],
        launches: float,
        activation_bytes: float,
        versions: dict[str, str],
        load: Load,
        wall_ms: float | None = None,
        warnings: Iterable[str] = (),
        notes: Iterable[str] = (),
        graph_ms: float | None = None,
    ) -> Result:
        """An estimate is a result without a wall time."""
        request, plan, card = self.request, self.plan, self.card
        ops = [*compute, *rows.collective_rows(plan, card, request.inter_node_bytes_per_s)]
        cautions = [*self.warnings, *warnings]
        caveats = (find_backend(op, name).caveat for (_, op), name in self.choice.items())
        if plan.collectives and not links.has_links(card.key):
            cautions.append(f"communication is left out: there is no link table for {card.name}")
        memory, used = rows.memory(plan, activation_bytes), {OPS[call.op].family for call in plan.calls}
        return Result(
            model=request.config.name,
            gpu=card.key,
            mode=request.mode,
            tp=plan.rank.tp,
            ep=plan.rank.ep,
            dtype=request.dtype,
            seqlens=request.seqlens,
            chunk=request.chunk,
            gates=request.values.gates if "gdn" in used else None,
            routing=request.values.routing if "moe" in used else None,
            preset=self.preset,
            source="estimated" if wall_ms is None else "measured",
            layers=request.config.layers,
            layers_built=len(plan.layers),
            ops=tuple(sorted(ops, key=lambda row: -row.ms)),
            launches=round(launches),
            wall_ms=wall_ms,
            memory_gib=memory,
            fits=rows.fits(memory, card),
            versions=versions,
            load=load,
            notes=tuple(
                dict.fromkeys(filter(None, (*caveats, *padding_notes(request.config, plan.precision), *notes)))
            ),
            warnings=tuple(cautions),
            control=_control(request, ops, wall_ms, graph_ms),
        )


def _control(request: Request, ops: list[OpRow], wall_ms: float | None, graph_ms: float | None) -> Control | None:
    if not isinstance(config := request.config, VlaConfig):
        return None
    stages_ms = {of: sum(row.ms for row in ops if row.block.startswith(f"{of}.")) for of, _ in config.stages.items()}
    hz, eager_hz = (1e3 / ms if ms else None for ms in (graph_ms, wall_ms))
    return Control(config.views, config.steps, stages_ms, graph_ms, hz, eager_hz)


def make_setup(request: Request, local: Card | None) -> Setup:
    """Measures on `local`, or with None estimates. Whatever cannot be done is refused here, before any work."""
    overrides, warnings = checked_names(request.backends), list[str]()
    card, estimator = local, None
    if card is None:
        estimator, warnings = _estimator(request)
        card = estimator.card
    links.check_group(card.key, request.rank.tp, request.inter_node_bytes_per_s)
    default = not request.preset or request.fastest
    preset = load_preset(default_preset(request, card) if default else request.preset or "")
    plan = plan_for(request, card, preset, overrides)
    what_if.check(request.what_if, plan, card)
    chosen = select(plan.calls, card, preset, overrides, obstacle_for(request, estimator), substitute=default)
    return Setup(request, plan, card, preset.name, chosen.choice, (*warnings, *chosen.warnings), estimator)


def _estimator(request: Request) -> tuple[Estimator, list[str]]:
    if request.trace:
        raise LayersimError("--trace records a real run, and this is an estimate; run on a GPU or with --device cpu")
    contents = store.read(card_key(request.gpu or DEFAULT_GPU))
    if not contents.points:
        raise LayersimError(
            f"there are no measurements for --gpu {request.gpu or DEFAULT_GPU}; use {listing(store.card_keys())}, "
            "or run `layersim calibrate` on that card and copy its store here"
        )
    unasked = [] if request.gpu else [f"there is no GPU here, so this is an estimate for the {DEFAULT_GPU.upper()}"]
    return estimator_of(contents), [*unasked, *contents.warnings]
