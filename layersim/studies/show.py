"""What a model is made of, and what can run here."""

from collections import Counter
from typing import Unpack, cast

from layersim.backends import backends_for, fused_backends
from layersim.measure.workers.worker import Progress, quiet
from layersim.ops import OPS
from layersim.planning.memory import cache_pages
from layersim.planning.modes import plan_of
from layersim.spec.cards import GIB
from layersim.spec.engines import ENGINES
from layersim.spec.models.blocks import ExpertsSpec
from layersim.spec.models.config import RESERVED_BLOCKS, ModelConfig
from layersim.spec.request.options import ModelSource, Options, make_request, parse_option, require_effect
from layersim.spec.results.summary import BackendSummary, BlockSummary, ModelSummary
from layersim.step.target import local_device


def show(model: ModelSource, **options: Unpack[Options]) -> ModelSummary:
    """Shapes, parameters and memory of one rank. With `draft`, they are those of a decode step."""
    if parse_option("draft", options.get("draft")) and not options.get("mode"):
        options["mode"] = "decode"
    request = make_request(model, **options)
    require_effect({"kv_dtype": request.kv_dtype}, [request])
    config, sliced, plan = request.config, request.rank.config, plan_of(request)
    counts = Counter(name for layer in config.layer_list() for name in layer)
    # The whole model is counted in bf16, where no width is padded.
    whole, layout, total = plan_of(make_request(config, dtype="bf16")), request.rank.parallelism, plan.total

    # An engine's padding of pages is left out, and a sliding window holds only its own tokens.
    kv_bytes = total.kv_bytes and sum(map(cache_pages(plan, ENGINES["pytorch"]).kv_bytes, plan.layout.seqlens))

    def sizes(name: str) -> dict[str, object]:
        if name in RESERVED_BLOCKS:
            return {"vocab": cast(ModelConfig, sliced).vocab, "tied": cast(ModelConfig, sliced).tie_embeddings}
        if (name := name.removeprefix("mtp.")) not in sliced.blocks:
            return {}
        found = (spec := sliced.blocks[name]).model_dump(exclude_none=True, exclude={"norm"})
        if isinstance(spec, ExpertsSpec) and layout.whole_experts:
            found["held"] = len(request.rank.experts(spec))
        return found

    def stage_parameters(stage: str) -> int:
        names = (name for name in whole.whole if name.startswith(f"{stage}.") and name != f"{stage}.adapter")
        return sum(whole.whole[name].parameters for name in names)

    return ModelSummary(
        model=config.name,
        description=config.description,
        dtype=request.dtype,
        hidden=config.hidden,
        layers=config.layers,
        tp=layout.tp,
        ep=layout.ep,
        seqlens=request.seqlens,
        parameters=whole.total.parameters,
        rank_parameters=total.parameters,
        blocks=tuple(
            BlockSummary(name, counts.get(name, 1), sizes(name), held.parameters) for name, held in plan.whole.items()
        ),
        memory_gib={"weights": total.weight_bytes / GIB, "state": total.state_bytes / GIB, "kv": kv_bytes / GIB},
        stage_parameters={stage: stage_parameters(stage) for stage in config.stage_names},
        kv_dtype=request.kv_dtype,
        drafts=request.drafts.count,
    )


def list_backends(progress: Progress = quiet) -> list[BackendSummary]:
    card, found = local_device(None, progress), []
    for op in dict.fromkeys((*OPS, *(backend.op for backend in fused_backends()))):
        for backend in backends_for(op, with_plugins=True).values():
            reason = "; ".join(filter(None, (backend.why_not_card(card), backend.why_not_installed())))
            found.append(BackendSummary(op, backend.name, backend.library.version, not reason, reason))
    return found
