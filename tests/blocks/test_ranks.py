"""Ranks that hold slices of one model's weights compute that model."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from layersim.ops import COLLECTIVES
from layersim.spec.request.parallelism import Parallelism, shard
from tests.blocks.small import HYBRID, build, passes_of, prefill, random_sequences, randomised
from tests.ops.compare import relative_error, sampler

# HYBRID has 2 KV heads, so 4 ranks replicate them.
LAYOUTS = pytest.mark.parametrize(("tp", "ep"), [(2, False), (2, True), (4, False), (4, True)])


def block_slices(block, rank):
    """The weights of an unsharded block that are not whole on `rank`."""

    def mine(weight, dim=0, sections=1):
        """The rank's share of each of the sections that are fused along `dim`."""
        parts = weight.chunk(sections, dim) if isinstance(sections, int) else weight.split(sections, dim)
        return torch.cat([part.chunk(rank.parallelism.tp, dim)[rank.tp_index] for part in parts], dim)

    def swiglu(ffn):
        return {"gate_up_proj": mine(ffn.gate_up_proj, -2, 2), "down_proj": mine(ffn.down_proj, -1)}

    spec = HYBRID.blocks[block.name]
    if spec.type == "gdn":
        keys, values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
        return {
            "in_proj_qkvz": mine(block.in_proj_qkvz, sections=[keys, keys, values, values]),
            "in_proj_ba": mine(block.in_proj_ba, sections=2),
            "conv_weight": mine(block.conv_weight, sections=[keys, keys, values]),
            "a_log": mine(block.a_log),
            "dt_bias": mine(block.dt_bias),
            "out_proj": mine(block.out_proj, 1),
        }
    if spec.type == "attention":
        q_gate, *kv = block.qkv_proj.split([n * spec.head_dim for n in (2 * spec.heads, *[spec.kv_heads] * 2)])
        shares = min(rank.parallelism.tp, spec.kv_heads)
        k, v = (weight.chunk(shares)[rank.tp_index * shares // rank.parallelism.tp] for weight in kv)
        return {"qkv_proj": torch.cat([mine(q_gate), k, v]), "o_proj": mine(block.o_proj, 1)}
    if spec.type == "mlp":
        return swiglu(block)
    whole_experts = {"gate_up_proj": mine(block.gate_up_proj), "down_proj": mine(block.down_proj)}
    shared = {f"shared.{key}": weight for key, weight in swiglu(block.shared).items()}
    return (whole_experts if rank.parallelism.ep else swiglu(block)) | shared


def ranks_of(whole, tp, ep):
    models = []
    for index in range(tp):
        rank, weights = shard(whole.context.rank.config, Parallelism(tp, ep), index), whole.state_dict()
        for key in ("embedding.weight", "head.weight"):
            padding = weights[key].new_zeros(-len(weights[key]) % tp, HYBRID.hidden)
            weights[key] = torch.cat([weights[key], padding]).chunk(tp)[index]
        for place, block in enumerate(whole.blocks):
            weights |= {f"blocks.{place}.{key}": part for key, part in block_slices(block, rank).items()}
        models.append(build(rank))
        models[-1].load_state_dict(weights)
    return models


def prefill_together(models, sequences, chunk=None):
    """Each rank's logits, from a thread for each and collectives that really communicate."""
    barrier, parts = Barrier(len(models), timeout=60), [None] * len(models)

    def work(model):
        def runner(block, op, args):
            if op.name not in COLLECTIVES:
                return op.reference(*args)
            parts[model.context.rank.index] = args[0]
            barrier.wait()
            result = sum(parts) if op.name == "all_reduce" else torch.cat(parts, dim=1)
            barrier.wait()
            return result

        model.context.runner = runner
        return prefill(model, sequences, chunk)

    with ThreadPoolExecutor(len(models)) as pool:
        return list(pool.map(work, models))


@LAYOUTS
def test_every_rank_ends_with_the_unsharded_logits(tp, ep):
    whole, sequences = randomised(build(shard(HYBRID))), random_sequences(1, 70, 9)
    expected = prefill(whole, sequences)
    for logits in prefill_together(ranks_of(whole, tp, ep), sequences, chunk=48):
        assert relative_error(logits, expected) < 1e-4


def test_a_tied_vocabulary_that_tp_does_not_divide_is_padded():
    whole = randomised(build(shard(HYBRID.model_copy(update={"vocab": 93, "tie_embeddings": True}))))
    sequences = [torch.arange(93), torch.tensor([0])]
    logits, *_ = prefill_together(ranks_of(whole, 4, False), sequences)
    assert relative_error(logits[:, :93], prefill(whole, sequences)) < 1e-4


@LAYOUTS
def test_the_ranks_outputs_of_each_block_sum_to_the_unsharded_one(tp, ep):
    def outputs(model):
        [(ids, batch)] = passes_of(model, sequences)
        return [model.embedding(ids), *(block(x, batch) for block in model.blocks)]

    whole, sequences = randomised(build(shard(HYBRID))), random_sequences(1, 70, 9)
    x = sampler().normal(80, HYBRID.hidden)
    by_rank = map(outputs, ranks_of(whole, tp, ep))
    for block, expected, *parts in zip([whole.embedding, *whole.blocks], outputs(whole), *by_rank, strict=True):
        assert relative_error(sum(parts), expected) < 1e-5, block.name
