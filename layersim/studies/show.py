"""What a model is made of, and what can run here."""

from collections import Counter
from typing import Unpack

from layersim.backends import backends_for
from layersim.blocks.plan import make_plan
from layersim.measure.worker import Progress, quiet
from layersim.ops import OPS
from layersim.spec.cards import GIB
from layersim.spec.catalog import load_model
from layersim.spec.request import ModelSource, Options, make_request
from layersim.spec.sharding import shard
from layersim.spec.summary import BackendSummary, BlockSummary, ModelSummary
from layersim.studies.target import local_device


def show(model: ModelSource, **options: Unpack[Options]) -> ModelSummary:
    """Shapes, parameters and memory of one rank. Memory is for bf16 whatever the checkpoint's dtype."""
    config = load_model(model)
    request = make_request(config, **(options | {"dtype": options.get("dtype") or "bf16"}))
    plan = make_plan(request.rank, request.layers, request.seqlens, request.chunk)
    counts, sliced = Counter(name for layer in config.layer_list() for name in layer), request.rank.config

    def sizes(name: str) -> dict[str, object]:
        if name not in sliced.blocks:
            return {"vocab": sliced.vocab, "tied": config.tie_embeddings}
        found = sliced.blocks[name].model_dump(exclude_none=True)
        return found | ({"held": found["experts"] // request.rank.tp} if request.rank.ep and "experts" in found else {})

    total = plan.total
    return ModelSummary(
        model=config.name,
        description=config.description,
        dtype=config.dtype,
        hidden=config.hidden,
        layers=config.layers,
        tp=request.rank.tp,
        ep=request.rank.ep,
        seqlens=request.seqlens,
        parameters=make_plan(shard(config), request.layers, (1,)).total.parameters,
        rank_parameters=total.parameters,
        blocks=tuple(
            BlockSummary(name, counts.get(name, 1), sizes(name), held.parameters) for name, held in plan.whole.items()
        ),
        memory_gib={
            "weights": total.weight_bytes / GIB,
            "state": total.state_bytes / GIB,
            "kv": total.kv_bytes / GIB,
        },
    )


def list_backends(progress: Progress = quiet) -> list[BackendSummary]:
    card, found = local_device(None, progress), []
    for op in OPS:
        for backend in backends_for(op, with_plugins=True).values():
            reason = "; ".join(filter(None, (backend.why_not_card(card), backend.library.why_missing())))
            found.append(BackendSummary(op, backend.name, backend.library.version, not reason, reason))
    return found
