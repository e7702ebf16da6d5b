"""Run by each of four ranks: compares every layout with the unsharded model, and counts the bytes that it moves."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from layersim.blocks.training.model import _next_tokens
from layersim.measure.ranks import group
from layersim.measure.ranks.runner import RankRunner, TrainingRankRunner
from layersim.measure.training.runners import TrainingPlainRunner
from layersim.ops import COLLECTIVES, OPS
from layersim.ops.exchanges.experts import DeepEp
from layersim.ops.loss import NO_TARGET
from layersim.planning.modes import Prefill, Train
from layersim.spec.models.config import ModelConfig
from layersim.spec.request.parallelism import HIGH_THROUGHPUT, LOW_LATENCY, Parallelism, shard
from layersim.spec.request.training import Training
from layersim.spec.request.values import Values
from tests.blocks.small import HYBRID, randomised
from tests.blocks.test_ranks import block_slices
from tests.ops.compare import CPU

RANKS = 4
HEADS = {"key_heads": 2, "value_heads": 2, "key_dim": 8, "value_dim": 16}
EXPERTS = {"experts": 4, "top_k": 2, "width": 16}


def model_of(*blocks):
    named = {block["type"]: block for block in blocks}
    sizes = {"hidden": 32, "layers": 1, "vocab": 64}
    return ModelConfig.model_validate({"name": "other", **sizes, "blocks": named, "pattern": [list(named)]})


SCANS = model_of(
    {"type": "kda", **HEADS},
    {"type": "comba", **HEADS},
    {"type": "ssd", "heads": 4, "head_dim": 8, "state_dim": 16, "groups": 2},
    {"type": "relu2_moe", **EXPERTS, "shared_width": 16},
    {"type": "clamped_moe", **EXPERTS},
)
CACHED = model_of(
    {"type": "mla", "heads": 2, "kv_rank": 16, "key_dim": 8, "rope_dim": 4, "value_dim": 8},
    {"type": "attention", "heads": 2, "kv_heads": 1, "head_dim": 8, "window": 7, "sinks": True},
    {"type": "sigmoid_moe", **EXPERTS},
)
QUANTISED = model_of({"type": "attention", "heads": 2, "kv_heads": 1, "head_dim": 16}, {"type": "moe", **EXPERTS})


class Case(NamedTuple):
    config: ModelConfig
    layout: Parallelism
    modes: tuple = (Prefill(), Train(Training()))
    seqlens: tuple[int, ...] = (24, 40)
    dtype: str = "bf16"
    kv_dtype: str = "bf16"


CASES = {
    "gathered": Case(HYBRID, Parallelism(dp=4, expert_ranks=4)),
    "two copies of the experts": Case(HYBRID, Parallelism(dp=4, expert_ranks=2, all2all=LOW_LATENCY)),
    "sequence parallel": Case(HYBRID, Parallelism(2, dp=2, expert_ranks=4), seqlens=(24, 9)),
    "one row for each rank": Case(HYBRID, Parallelism(2, dp=2, expert_ranks=4, all2all=HIGH_THROUGHPUT), seqlens=(99,)),
    "cp": Case(HYBRID, Parallelism(cp=4)),
    "cp and tp": Case(HYBRID, Parallelism(2, cp=2)),
    "other scans": Case(SCANS, Parallelism(dp=2, cp=2, expert_ranks=4, all2all=HIGH_THROUGHPUT), seqlens=(12, 20)),
    "absorbed mla and windows": Case(CACHED, Parallelism(cp=4, expert_ranks=2), (Prefill(),)),
    "expanded mla": Case(CACHED, Parallelism(dp=2, cp=2), (Prefill(),), (2052, 8)),
    "fp8 gathered": Case(QUANTISED, Parallelism(cp=4, expert_ranks=4), (Prefill(),), dtype="fp8-row", kv_dtype="fp8"),
    "fp8 deepep": Case(
        QUANTISED, Parallelism(dp=4, expert_ranks=4, all2all=LOW_LATENCY), (Prefill(),), dtype="fp8-row"
    ),
}


def relative_error(got, expected):
    return float((got.detach().float() - expected.detach().float()).norm() / expected.detach().float().norm())


def built(case, mode, rank, device=CPU):
    """In fp32, unless it is quantised. Every op runs on the backend `torch`."""
    context = mode.context(rank, device, Values(), case.config.precision(case.dtype, case.kv_dtype))
    context.dtype = torch.float32 if case.dtype == "bf16" else context.dtype
    return mode.build(context, case.config.layer_list())


def local_runner(model, mode):
    choice = {(part.name, op): "torch" for part in model.parts() for op in OPS if not OPS[op].fused}
    return TrainingPlainRunner(choice) if mode.name == "train" else lambda block, op, args: op.reference(*args)


def own_weights(whole, rank):
    """The rank's weights, as functions of the unsharded ones."""
    weights, tp = whole.state_dict(keep_vars=True), rank.parallelism.tp
    for key in ("embedding.weight", "head.weight"):
        weights[key] = weights[key].chunk(tp)[rank.tp_index]
    for place, block in enumerate(whole.blocks):
        prefix, routed = f"blocks.{place}.", set(map(id, block.routed_weights()))
        if routed and rank.parallelism.expert_ranks > 1:
            held = rank.experts(block.spec)
            names = {name for name, each in (*block.named_parameters(), *block.named_children()) if id(each) in routed}
            keys = (prefix + key for key in block.state_dict() if key.split(".")[0] in names)
            weights |= {key: weights[key][held.start : held.stop] for key in keys}
        elif tp > 1:
            weights |= {prefix + key: part for key, part in block_slices(block, rank).items()}
    return weights


def count_bytes(moved, hidden):
    """Counts the larger buffer of each collective. Of an all-to-all, it counts the hidden states that are sent."""

    def counted(kind, function):
        def run(*args, **options):
            tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
            if kind != "all_to_all":
                moved[kind] += max(each.nbytes for each in tensors)
            elif (rows := tensors[1]).shape[1] == hidden[0]:
                # A row in FP8 comes with its scale, in a call of its own.
                moved[kind] += rows.nbytes + 4 * len(rows) * (rows.dtype == torch.uint8)
            return function(*args, **options)

        return run

    group.all_gather = counted("all_gather", group.all_gather)
    group.reduce_scatter = counted("reduce_scatter", group.reduce_scatter)
    dist.all_reduce = counted("all_reduce", dist.all_reduce)
    dist.all_to_all_single = counted("all_to_all", dist.all_to_all_single)


def priced_bytes(case, mode, rank):
    found = Counter()
    for call in mode.record(built(case, mode, rank, torch.device("meta")), case.seqlens, None)[1]:
        op = COLLECTIVES[call.op]
        found["all_to_all" if isinstance(op, DeepEp) else op.table or op.family] += op.bytes(call.shape)
    return found


def compare(case, mode, moved):
    rank, lengths = shard(case.config, case.layout, dist.get_rank()), case.seqlens
    layout, whole = rank.parallelism, built(case, mode, shard(case.config))
    with torch.no_grad():
        whole = randomised(whole.initialise()) if case.dtype == "bf16" else whole.initialise()
    whole.context.runner = local_runner(whole, mode)
    [(_, everything)] = whole.prepare(lengths * layout.dp)
    ids = torch.randint(case.config.vocab, (everything.tokens,), generator=torch.Generator().manual_seed(1))

    model, weights = built(case, mode, rank), own_weights(whole, rank)
    model.load_state_dict(weights)
    [(_, batch)] = model.prepare(lengths)
    first = rank.index // (layout.tp * layout.cp) * len(lengths)
    rows = torch.cat([everything.offsets[first + p.sequence] + p.prefix + torch.arange(p.length) for p in batch.pieces])
    runner = TrainingRankRunner if mode.name == "train" else RankRunner
    runner.install_hooks(model)
    model.context.runner = runner(local_runner(model, mode), model)
    moved.clear()
    if mode.name == "prefill":
        error = relative_error(model.hidden(ids[rows], batch), whole.hidden(ids, everything)[rows])
        if layout.tp > 1:
            model.head(model.context.empty(batch.tokens, case.config.hidden).zero_(), batch)
        found = {"outputs": error, "moved": dict(moved)}
        if layout.cp > 1 and layout.tp == 1:
            pairs = zip(model.blocks, whole.blocks, strict=True)
            states = ((a.state_cache, b.state_cache) for a, b in pairs if hasattr(a, "state_cache"))
            errors = (relative_error(a[1:], b[1 + first :][: len(lengths)]) for a, b in states)
            found["outputs"] = max([error, *errors])
    else:
        found = compare_gradients(model, whole, weights, ids, rows, (batch, everything), moved)
    return found | {"priced": priced_bytes(case, mode, rank)}


def compare_gradients(model, whole, weights, ids, rows, batches, moved):
    (batch, everything), layout = batches, model.context.rank.parallelism
    targets = _next_tokens(ids, everything)
    share = (batch.memo("targets", lambda: targets[rows]) != NO_TARGET).sum() / (targets != NO_TARGET).sum()
    loss = share * model.requires_grad_()(ids[rows], batch)
    loss.backward()
    found = {"moved": dict(moved)}
    # Without sequence parallelism, every TP rank has the whole gradient of the residual stream's norms.
    copies = 1 if layout.sequence_parallel else layout.tp
    own = {name: each.grad / (copies if name.startswith("norms.") else 1) for name, each in model.named_parameters()}
    summed = torch.autograd.grad([weights[name] for name in own], list(whole.parameters()), list(own.values()))
    dist.all_reduce(flat := torch.cat([loss.detach()[None] / layout.tp, *(each.flatten() for each in summed)]))
    loss, *summed = flat.split([1, *(each.numel() for each in summed)])
    (expected := whole(ids, everything)).backward()
    errors = [relative_error(got, each.grad.flatten()) for got, each in zip(summed, whole.parameters(), strict=True)]
    return found | {"outputs": relative_error(loss[0], expected.detach()), "gradients": max(errors)}


def main():
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    moved, hidden, found = Counter(), [0], {}
    count_bytes(moved, hidden)
    for name, case in CASES.items():
        hidden[0] = case.config.hidden
        found[name] = {mode.name: compare(case, mode, moved) for mode in case.modes}
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
