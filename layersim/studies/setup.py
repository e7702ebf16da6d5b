"""A request made concrete: its calls, its card and its backends. Bad input ends here, before any work."""

from collections.abc import Iterable
from dataclasses import dataclass

from layersim.backends.selection import Choice
from layersim.blocks.plan import Plan
from layersim.estimate import links
from layersim.spec.cards import Card
from layersim.spec.request import Request
from layersim.spec.result import Load, OpRow, Result
from layersim.studies import rows


@dataclass(frozen=True)
class Setup:
    request: Request
    plan: Plan
    card: Card
    preset: str
    choice: Choice
    warnings: tuple[str, ...]

    def result(
        self,
        compute: Iterable[OpRow],
        launches: float,
        activation_bytes: float,
        versions: dict[str, str],
        load: Load,
        wall_ms: float | None = None,
        warnings: Iterable[str] = (),
    ) -> Result:
        """An estimate is a result without a wall time."""
        request, plan, card = self.request, self.plan, self.card
        ops = [*compute, *rows.collective_rows(plan, card, request.inter_node_bytes_per_s)]
        notes = [*self.warnings, *warnings]
        if plan.collectives and not links.has_links(card.key):
            notes.append(f"communication is left out: there is no link table for {card.name}")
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
            warnings=tuple(notes),
        )
