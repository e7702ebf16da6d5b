"""A request made concrete: its calls, its card and its backends."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from layersim.backends import find_backend
from layersim.backends.selection import Choice, Obstacle, checked_names, not_installed, select
from layersim.blocks.plan import Plan, make_plan
from layersim.estimate import links, store
from layersim.estimate.estimator import Estimator, estimator_of
from layersim.spec.cards import Card, card_key
from layersim.spec.errors import LayersimError, listing
from layersim.spec.presets import load_preset
from layersim.spec.request import Request
from layersim.spec.result import Load, OpRow, Result
from layersim.studies import rows, what_if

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
    ) -> Result:
        """An estimate is a result without a wall time."""
        request, plan, card = self.request, self.plan, self.card
        ops = [*compute, *rows.collective_rows(plan, card, request.inter_node_bytes_per_s)]
        cautions = [*self.warnings, *warnings]
        caveats = (find_backend(op, name).caveat for (_, op), name in self.choice.items())
        if plan.collectives and not links.has_links(card.key):
            cautions.append(f"communication is left out: there is no link table for {card.name}")
        memory, used = rows.memory(plan, activation_bytes), {call.op for call in plan.calls}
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
            notes=tuple(dict.fromkeys(filter(None, (*caveats, *notes)))),
            warnings=tuple(cautions),
        )


def make_setup(request: Request, local: Card | None) -> Setup:
    """Measures on `local`, or with None estimates. Whatever cannot be done is refused here, before any work."""
    overrides, warnings = checked_names(request.backends), list[str]()
    plan = make_plan(request.rank, request.layers, request.seqlens, request.chunk)
    card, estimator = local, None
    if card is None:
        estimator, warnings = _estimator(request)
        card = estimator.card
    links.check_group(card.key, request.rank.tp, request.inter_node_bytes_per_s)
    what_if.check(request.what_if, plan, card)
    default = not request.preset or request.fastest
    preset = load_preset(("torch" if card.is_cpu else "vllm") if default else request.preset or "")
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
