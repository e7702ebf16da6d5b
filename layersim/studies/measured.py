"""Runs a setup on the local device and scales it to the whole model."""

from dataclasses import replace

from layersim.backends import find_backend
from layersim.measure.timing import Job, measure
from layersim.measure.worker import LESS_MEMORY, SHARED, Progress
from layersim.spec.cards import GIB
from layersim.spec.errors import LayersimError
from layersim.spec.result import Result
from layersim.studies import rows
from layersim.studies.setup import Setup
from layersim.studies.verify import require_correct

NOTABLE_SHARE = 0.01


def measured(setup: Setup, progress: Progress) -> Result:
    request, plan, card = setup.request, setup.plan, setup.card
    _require_room(setup)
    backends = {site: find_backend(site[1], name) for site, name in setup.choice.items()}
    require_correct(plan, setup.choice, card, request.timeout_s, progress)
    job = Job(plan, request.values, card, setup.choice, trace=request.trace)
    found = SHARED.call(measure, job, timeout_s=request.timeout_s, progress=progress)

    timing = found.timing
    costs = [
        rows.CallCost(ms, "measured", kernels) for ms, kernels in zip(timing.calls_ms, timing.kernels, strict=True)
    ]
    stray = rows.unattributed_row(plan, timing.unattributed)
    ops = [*rows.op_rows(plan, setup.choice, card, costs), stray]
    compute_ms = sum(row.ms for row in ops)
    warnings = []
    if stray.ms > NOTABLE_SHARE * compute_ms:
        warnings.append(f"{stray.ms / compute_ms:.0%} of the GPU's time ran outside every op; see --kernels")
    libraries = [find_backend("linear", "torch").library, *(backend.library for backend in backends.values())]
    result = setup.result(
        ops,
        launches=sum(kernel.calls for row in ops for kernel in row.kernels),
        activation_bytes=found.activation_bytes or max(plan.live_bytes),
        versions=dict(library.installed for library in libraries if library.installed),
        load=timing.load,
        wall_ms=compute_ms * max(1.0, found.wall_ms / sum(timing.calls_ms)),
        warnings=warnings,
    )
    return replace(result, allocated_gib=found.allocated_bytes and found.allocated_bytes / GIB)


def _require_room(setup: Setup) -> None:
    plan, card = setup.plan, setup.card
    needed = plan.built.weight_bytes + plan.built.state_bytes + plan.built.kv_bytes + max(plan.live_bytes)
    if needed > card.memory_bytes:
        raise LayersimError(
            f"out of memory: the {len(plan.layers)} layers to be run need at least {needed / GIB:,.0f} GiB, and "
            f"{card.name} has {card.memory_bytes / GIB:,.0f}; {LESS_MEMORY}"
        )
