"""Finds the micro-batch, checkpointing and FSDP with which a layout trains fastest and fits."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from layersim.measure.workers.worker import Progress, prefixed
from layersim.spec.errors import DoesNotFit
from layersim.spec.models.catalog import Config
from layersim.spec.request.options import make_request
from layersim.spec.request.workload import MAX_SEQUENCES, MAX_TOKENS
from layersim.spec.results.layouts import RankedLayout
from layersim.studies.evaluate import evaluate, prepare, with_what_if

CHECKPOINTING: tuple[dict[str, Any], ...] = (
    {"checkpoint": False},
    {"checkpoint": True, "checkpoint_policy": "selective"},
    {"checkpoint": True},
)
PAST_THE_PEAK = 0.98
"""Once the rate has fallen to this share of its best, as a pipeline's does, no larger micro-batch is tried."""
LEAST_CP_TOKENS = 4096


def is_useful_cp(seqlens: tuple[int, ...], global_batch: int, layout: dict[str, Any]) -> bool:
    """Above 2, CP must leave each rank enough tokens, unless the global batch is too small for more replicas."""
    cp, has_room = layout["cp"], not global_batch % (2 * layout["dp"] * len(seqlens))
    return bool(cp <= 2 or sum(seqlens) >= cp * LEAST_CP_TOKENS or not has_room)


def best_step(config: Config, options: dict[str, Any], global_batch: int, progress: Progress) -> RankedLayout:
    """`global_batch` counts the sequences of one optimizer step, over all replicas and micro-batches."""
    seqlens, replicas = make_request(config, **options).seqlens, options["dp"]
    repeats, rest = divmod(global_batch, replicas * len(seqlens))
    if rest:
        each = f" of {len(seqlens)} sequences each" * (len(seqlens) > 1)
        raise DoesNotFit(f"--global-batch {global_batch} cannot be split evenly over {replicas} replicas{each}")
    most = min(repeats, MAX_SEQUENCES // len(seqlens), MAX_TOKENS // sum(seqlens))
    batches = [batch for batch in range(1, most + 1) if not repeats % batch]

    def tries(fsdp: bool) -> Iterator[RankedLayout]:
        """Recomputing more is slower, so each policy gets only the micro-batches that fit with none before it."""
        left = batches.copy()
        for checkpointing in CHECKPOINTING:
            best_rate = 0.0
            for batch in left.copy():
                step = {"batch": batch, "accumulate": repeats // batch, **checkpointing, "fsdp": fsdp}
                yield (layout := _estimated(config, options | step, progress))
                if layout.meets:
                    left.remove(batch)
                    best_rate = max(best_rate, rate := layout.tokens_per_s_per_gpu or 0)
                    if rate < PAST_THE_PEAK * best_rate:
                        return
                # Larger micro-batches need more memory, except that a single one keeps no earlier gradients.
                elif batches[-2:] != [batch, repeats]:
                    break

    sharding = (False, True) if replicas * options["cp"] > 1 else (False,)
    return min(chain.from_iterable(map(tries, sharding)), key=lambda layout: layout.order)


def _estimated(config: Config, options: dict[str, Any], progress: Progress) -> RankedLayout:
    request, doing = make_request(config, **options), prefixed(f"micro-batch {options['batch']}", progress)
    doing("estimating")
    setup = prepare(request, None, doing)
    result = with_what_if(setup, evaluate(setup, doing), request.what_if)
    assert result.budget_gib
    peak_gib, budget_gib = result.memory_gib.peak, result.budget_gib
    reason = (
        f"it does not fit: memory peaks at {peak_gib:,.1f} GiB at the least, and the budget is {budget_gib:,.1f} GiB"
    )
    return RankedLayout(
        options,
        result.tokens_per_s_per_gpu,
        meets=bool(result.fits),
        reason=None if result.fits else reason,
        excess=peak_gib / budget_gib,
        step_ms=result.step_ms,
        peak_gib=peak_gib,
        warnings=result.warnings,
    )
