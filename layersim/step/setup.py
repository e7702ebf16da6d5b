"""Chooses a request's plan, card and backends, and builds the result from the times of its calls."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from layersim.backends import Backend, find_backend
from layersim.backends.selection import Choice, checked_names, not_installed, select, stand_ins, unfused_sites
from layersim.estimate import links, own_links
from layersim.estimate.estimator import Estimator, StepEstimate
from layersim.ops import OPS
from layersim.planning.modes import mode_of, plan_of
from layersim.planning.plan import Plan
from layersim.spec.calls import Call
from layersim.spec.cards import GIB, Card
from layersim.spec.engines import Engine
from layersim.spec.errors import LayersimError
from layersim.spec.models.fp8_sizes import padding_notes
from layersim.spec.request.options import Request
from layersim.spec.request.parallelism import HIGH_THROUGHPUT
from layersim.spec.request.presets import Preset, StandIn, load_preset
from layersim.spec.results.step import Load, OpRow, Result
from layersim.step import fusions, imbalance, pipeline, replicas, rows, traffic, what_if
from layersim.step.cards import estimator_for


def preset_for(request: Request, card: Card) -> Preset:
    """`--preset fastest` starts from the default preset."""
    default = "torch" if card.is_cpu else mode_of(request).default_preset
    return load_preset(default if request.fastest else request.preset or default).for_model(request.config.traits)


def plan_for(request: Request, card: Card, preset: Preset, overrides: Mapping[str, str]) -> Plan:
    """A fused op that the chosen backends lack runs as its parts, and those that are asked for replace theirs."""
    mode = mode_of(request).with_separate_projections(preset.separate_projections)
    if request.rank.parallelism.cp > 1 and mode.separate_projections:
        raise LayersimError(
            f"--cp is not modelled with preset {preset.name}, whose layers take whole sequences; use train"
        )
    plan = plan_of(request, mode)
    apart = unfused_sites(plan.calls, card, preset, overrides)
    plan = plan.changed(precision=replace(plan.precision, apart=apart)) if apart else plan
    return fusions.with_fusions(plan, request, preset, overrides)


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
    """Its `host_us` is the one that the request asks for."""
    stand_ins: Mapping[Call, StandIn]
    """The calls whose backend is not the kernel that the preset's engine really runs."""

    @property
    def backends(self) -> list[Backend]:
        return [find_backend(op, name) for part in self.parts for (_, op), name in part.choice.items()]

    @property
    def parts(self) -> "tuple[Setup, ...]":
        """The setups of single steps. A stream of requests has one for prefill and one for decode."""
        return (self,)

    def estimate(self) -> StepEstimate:
        assert self.estimator
        plan, engine = self.plan, self.engine
        return self.estimator.step(
            plan.calls,
            self.choice,
            self.request.values,
            plan.repeats,
            lambda busy_ms, kernels: engine.period_ms(busy_ms, plan.host(engine, kernels).ms),
        )

    def op_rows(self, costs: Sequence[rows.CallCost]) -> list[OpRow]:
        marked = [
            replace(cost, source="extrapolated") if call in self.stand_ins else cost
            for call, cost in zip(self.plan.calls, costs, strict=True)
        ]
        return rows.op_rows(self.plan, self.choice, self.card, self.request.values, marked)

    def with_what_if(self, result: Result, gains: what_if.Gains) -> Result:
        return what_if.apply(result, gains, self.plan, self.card, self.request.inter_node_bytes_per_s)

    def result(
        self,
        compute: Iterable[OpRow],
        costs: Sequence[rows.CallCost],
        activation_bytes: float,
        versions: dict[str, str],
        load: Load,
        warnings: Iterable[str],
        notes: Iterable[str],
        graph_ms: float | None,
        wall_ms: float | None = None,
    ) -> Result:
        """An estimate has no `wall_ms`. With real ranks, `compute` holds the collectives' rows too."""
        request, plan, card = self.request, self.plan, self.card
        ops, notes, cautions, traffic_ms = [*compute], [*notes], [*self.warnings, *warnings], 0.0
        layout, link = request.linked, request.inter_node_bytes_per_s
        if layout.gpus > 1 and not request.real_ranks:
            cautions += own_links.warnings(card.key)
            if links.has_links(card.key, layout.gpus):
                shares = request.training and layout.pp == 1
                exposed, traffic_ms = replicas.replica_rows(plan, card, ops, link) if shares else ([], 0.0)
                cautions += [] if link else links.assumed_network(card.key, layout)
                uneven = imbalance.waiting_rows(plan, self.choice, card, request.values)
                ops += [*traffic.estimated_rows(plan, card, self.engine, link), *uneven, *exposed]
                notes += [*[replicas.OVERLAP] * bool(exposed), *links.own_table_notes(card.key, layout)]
                notes += [*traffic.notes(plan, self.engine), *[imbalance.NOTE] * bool(uneven)]
            else:
                smaller = f" with {layout.gpus} ranks" if links.has_links(card.key) else ""
                cautions.append(f"communication is left out: there is no link table for {card.name}{smaller}")
        if layout.pp > 1:
            waits, traffic_ms = pipeline.pipeline_rows(plan, card, ops, link)
            ops += waits
            notes += [pipeline.NOTE, *[replicas.OVERLAP] * bool(traffic_ms)]
        notes += [entry.note for entry in self.stand_ins.values()]
        caveats = (find_backend(c.op, self.choice[c.block, c.op]).caveat_at(c.shape) for c in dict.fromkeys(plan.calls))
        footprints = {call: cost.footprint for call, cost in zip(plan.calls, costs, strict=True)}
        stages = plan.mode.stages(plan, footprints)
        fullest = max((stage.memory_gib for stage in stages), key=lambda each: each.peak, default=None)
        memory = fullest or plan.mode.memory(plan, self.engine, activation_bytes, footprints)
        budget_gib = None if card.is_cpu else self.engine.budget_bytes(card, memory.activations * GIB) / GIB
        used = {family for name in {call.op for call in plan.calls} for family in OPS[name].families}
        of_model = (*request.config.notes, *padding_notes(request.config, plan.precision))
        result = Result(
            model=request.config.name,
            gpu=card.key,
            mode=request.mode,
            tp=layout.tp,
            ep=layout.ep,
            dp=plan.rank.parallelism.dp,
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
            notes=tuple(dict.fromkeys(filter(None, (*caveats, *of_model, *notes, *fusions.notes(plan))))),
            warnings=tuple(cautions),
            host=plan.host(self.engine, [cost.kernels for cost in costs]),
            budget_gib=budget_gib,
            prefix=request.prefix,
            kv_dtype=request.kv_dtype,
            stages=stages,
            cp=layout.cp,
            expert_ranks=layout.expert_ranks,
            all2all=layout.all2all,
        )
        return plan.mode.add_figures(result, plan, card, graph_ms, traffic_ms)


def make_setup(request: Request, local: Card | None, fused: Mapping[str, str] | None = None) -> Setup:
    """The step is measured on `local`, or estimated if that is None. An impossible one is refused before any work.

    `fused` adds fused ops and their backends to the preset.
    """
    overrides, warnings = checked_names(request.backends), list[str]()
    card, estimator = local, None
    mode_of(request).check_backends(request, overrides)
    if card is None:
        estimator, warnings = estimator_for(request)
        card = estimator.card
    preset = preset_for(request, card).adding(fused or {})
    plan = plan_for(request, card, preset, overrides)
    if not (estimator or card.is_cpu or request.layers_given or request.real_ranks):
        plan = plan.mode.plan_to_measure(plan, card)
    what_if.check_gains(request.what_if, [plan], card, request.real_ranks)
    if not request.real_ranks:
        traffic.require_prices(plan, card)
    obstacle = plan.mode.obstacle(partial(estimator.why_not, values=request.values) if estimator else not_installed)
    chosen = select(plan.calls, card, preset, overrides, obstacle, substitute=not request.preset or request.fastest)
    if preset.separate_projections != plan.mode.separate_projections:
        warnings.append(
            f"preset {preset.name} is for training; a prefill keeps an engine's merged projections and caches"
        )
    engine = plan.mode.engine(preset)
    if plan.rank.parallelism.all2all_in(plan.mode.name == "decode") == HIGH_THROUGHPUT:
        engine = replace(engine, graph_tokens=0)  # that mode waits for the host
    quantised = plan.precision.scaling or request.dtype == "mxfp4"
    default_us = 0 if card.is_cpu else engine.quantised_host_us if quantised else engine.host_us
    engine = replace(engine, host_us=default_us if request.host_us is None else request.host_us)
    warnings += chosen.warnings
    substitutes = stand_ins(plan.calls, plan.rank.parallelism.whole_experts, chosen.choice, preset, overrides)
    return Setup(request, plan, card, preset.name, chosen.choice, tuple(warnings), estimator, engine, substitutes)
