"""A request made concrete: its calls, its card and its backends."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from layersim.backends import find_backend
from layersim.backends.selection import (
    Choice,
    Obstacle,
    checked_names,
    for_training,
    not_installed,
    require_trainable,
    select,
    stand_ins,
)
from layersim.estimate import links, own_links, store
from layersim.estimate.estimator import Estimator, StepEstimate, estimator_of
from layersim.ops import OPS
from layersim.planning.host import host_of
from layersim.planning.plan import Plan
from layersim.spec.calls import Call, Footprint
from layersim.spec.cards import CARDS, GIB, Card, card_key
from layersim.spec.engines import Engine
from layersim.spec.errors import LayersimError, listing
from layersim.spec.models.fp8_sizes import padding_notes
from layersim.spec.models.robot import VlaConfig
from layersim.spec.request.options import Request
from layersim.spec.request.presets import StandIn, load_preset
from layersim.spec.results.step import Control, Load, OpRow, Result, Trained
from layersim.step import replicas, rows, what_if
from layersim.step.memory import inference_memory, training_memory
from layersim.step.planning import deepest_plan, default_preset, engine_for, fused_plan, plan_for

DEFAULT_GPU = "h200"


def obstacle_for(request: Request, estimator: Estimator | None) -> Obstacle:
    obstacle: Obstacle = partial(estimator.why_not, values=request.values) if estimator else not_installed
    return for_training(obstacle) if request.training else obstacle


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
    engine: Engine
    """With the host time that was asked for."""
    preset_stand_ins: Mapping[Call, StandIn] = field(default_factory=dict)

    @property
    def stand_ins(self) -> Mapping[Call, StandIn]:
        """The fastest backends are not meant to be any engine's."""
        return {} if self.preset == "fastest" else self.preset_stand_ins

    @property
    def obstacle(self) -> Obstacle:
        return obstacle_for(self.request, self.estimator)

    def estimate(self) -> StepEstimate:
        assert self.estimator
        plan, engine = self.plan, self.engine
        return self.estimator.step(
            plan.calls,
            self.choice,
            self.request.values,
            plan.repeats,
            lambda busy_ms, kernels: engine.period_ms(busy_ms, host_of(plan, engine, kernels).ms),
        )

    def op_rows(self, costs: Sequence[rows.CallCost]) -> list[OpRow]:
        marked = [
            replace(cost, source="extrapolated") if call in self.stand_ins else cost
            for call, cost in zip(self.plan.calls, costs, strict=True)
        ]
        return rows.op_rows(self.plan, self.choice, self.card, self.request.values, marked)

    def with_what_if(self, result: Result, gains: what_if.Gains) -> Result:
        """Shorter passes hide less of the traffic between replicas."""
        link = self.request.inter_node_bytes_per_s
        return what_if.apply(result, gains, lambda ops: replicas.replica_rows(self.plan, self.card, ops, link)[0])

    def result(
        self,
        compute: Iterable[OpRow],
        costs: Sequence[rows.CallCost],
        activation_bytes: float,
        versions: dict[str, str],
        load: Load,
        wall_ms: float | None = None,
        warnings: Iterable[str] = (),
        notes: Iterable[str] = (),
        graph_ms: float | None = None,
        footprints: Mapping[Call, Footprint] | None = None,
    ) -> Result:
        """An estimate is a result without a wall time. In training, `footprints` give the memory.

        With real ranks, `compute` holds the collectives' rows too.
        """
        request, plan, card = self.request, self.plan, self.card
        ops, notes, cautions, traffic_ms = [*compute], [*notes], [*self.warnings, *warnings], 0.0
        tp, dp = plan.rank.tp, plan.training.dp if plan.training else 1
        if tp * dp > 1 and not request.real_ranks:
            cautions += own_links.warnings(card.key)
            if links.has_links(card.key, tp * dp):
                exposed, traffic_ms = replicas.replica_rows(plan, card, ops, request.inter_node_bytes_per_s)
                ops += [*rows.collective_rows(plan, card, self.engine, request.inter_node_bytes_per_s), *exposed]
                notes += [*[replicas.OVERLAP] * bool(exposed), *links.own_table_notes(card.key, tp, dp)]
                notes += [rows.FUSED_ALL_REDUCE] * any(rows.is_fused(call, self.engine) for call in plan.collectives)
            else:
                smaller = f" with {tp * dp} ranks" if links.has_links(card.key) else ""
                cautions.append(f"communication is left out: there is no link table for {card.name}{smaller}")
        notes += [entry.note for entry in self.stand_ins.values()]
        caveats = (find_backend(op, name).caveat for (_, op), name in self.choice.items())
        memory = (
            training_memory(plan, footprints or {})
            if plan.training
            else inference_memory(plan, self.engine, activation_bytes)
        )
        budget_gib = None if card.is_cpu else self.engine.budget_bytes(card, memory.activations * GIB) / GIB
        used = {OPS[call.op].family for call in plan.calls}
        of_model = (*request.config.notes, *padding_notes(request.config, plan.precision))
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
            launches=round(sum(kernel.calls for row in ops if not row.collective for kernel in row.kernels)),
            wall_ms=wall_ms,
            memory_gib=memory,
            fits=None if budget_gib is None else memory.peak <= budget_gib,
            versions=versions,
            load=load,
            notes=tuple(dict.fromkeys(filter(None, (*caveats, *of_model, *notes)))),
            warnings=tuple(cautions),
            control=_control(request, ops, wall_ms, graph_ms),
            training=_trained(plan, card, traffic_ms),
            host=host_of(plan, self.engine, [cost.kernels for cost in costs]),
            budget_gib=budget_gib,
        )


def _trained(plan: Plan, card: Card, traffic_ms: float) -> Trained | None:
    if not plan.training:
        return None
    flops = 3 * sum(plan.repeats(call) * OPS[call.op].flops(call.shape) for call in plan.block_calls)
    return Trained(plan.training, flops, None if card.is_cpu else card.peak_flops, traffic_ms)


def _control(request: Request, ops: list[OpRow], wall_ms: float | None, graph_ms: float | None) -> Control | None:
    if not isinstance(config := request.config, VlaConfig):
        return None
    stages_ms = rows.stages_ms((stage for stage, _ in config.stages.items()), ops)
    hz, eager_hz = (1e3 / ms if ms else None for ms in (graph_ms, wall_ms))
    return Control(config.views, config.steps, stages_ms, graph_ms, hz, eager_hz)


def make_setup(request: Request, local: Card | None) -> Setup:
    """Measures on `local`, or with None estimates. Whatever cannot be done is refused here, before any work."""
    overrides, warnings = checked_names(request.backends), list[str]()
    card, estimator = local, None
    if request.training and overrides:
        require_trainable(fused_plan(request).calls, overrides)
    if card is None:
        estimator, warnings = _estimator(request)
        card = estimator.card
    if not request.real_ranks:
        dp = request.training.dp if request.training else 1
        links.check_group(card.key, request.rank.tp, request.inter_node_bytes_per_s, dp)
    default = not request.preset or request.fastest
    preset = load_preset(default_preset(request, card) if default else request.preset or "")
    plan = plan_for(request, card, preset, overrides)
    if plan.training and not (estimator or card.is_cpu or request.layers_given or request.real_ranks):
        plan = deepest_plan(plan, card)
    what_if.check(request.what_if, plan, card, request.real_ranks)
    chosen = select(plan.calls, card, preset, overrides, obstacle_for(request, estimator), substitute=default)
    if preset.separate_projections and not request.training:
        warnings.append(
            f"preset {preset.name} is for training; a prefill keeps an engine's merged projections and caches"
        )
    return Setup(
        request,
        plan,
        card,
        preset.name,
        chosen.choice,
        (*warnings, *chosen.warnings),
        estimator,
        engine_for(request, card, preset),
        stand_ins(plan.calls, plan.rank.ep, chosen.choice, preset, overrides),
    )


def stored_for(gpu: str) -> store.Contents:
    contents = store.read(gpu if gpu in CARDS else card_key(gpu))
    if not contents.points:
        raise LayersimError(
            f"there are no measurements for --gpu {gpu}; use {listing(store.card_keys())}, "
            "or run `layersim calibrate` on that card and copy its store here"
        )
    return contents


def _estimator(request: Request) -> tuple[Estimator, list[str]]:
    if request.trace:
        raise LayersimError("--trace records a real run, and this is an estimate; run on a GPU or with --device cpu")
    contents = stored_for(request.gpu or DEFAULT_GPU)
    if request.training and not any(point.training for point in contents.points):
        assert contents.card
        raise LayersimError(
            f"training cannot be estimated for {contents.card.name}, because no training step has been measured there; "
            "run `layersim calibrate --mode train` on that card and copy its store here, or use --device cpu"
        )
    unasked = [] if request.gpu else [f"there is no GPU here, so this is an estimate for the {DEFAULT_GPU.upper()}"]
    return estimator_of(contents, request.training is not None), [*unasked, *contents.warnings]
