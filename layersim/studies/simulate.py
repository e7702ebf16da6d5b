"""One step of one model."""

from typing import Unpack

from layersim.measure.worker import Progress, quiet
from layersim.spec.request import ModelSource, Options, make_request
from layersim.spec.result import Result
from layersim.studies.target import local_device


def simulate(model: ModelSource, *, progress: Progress = quiet, **options: Unpack[Options]) -> Result:
    request = make_request(model, **options)
    card = local_device(request.device, progress)
    from layersim.backends.selection import checked_names, select
    from layersim.blocks.plan import make_plan
    from layersim.spec.presets import load_preset
    from layersim.studies.measured import measured
    from layersim.studies.setup import Setup

    plan = make_plan(request.rank, request.layers, request.seqlens, request.chunk)
    preset = load_preset(request.preset or ("torch" if card.is_cpu else "vllm"))
    chosen = select(plan.calls, card, preset, checked_names(request.backends), substitute=not request.preset)
    return measured(Setup(request, plan, card, preset.name, chosen.choice, chosen.warnings), progress)
