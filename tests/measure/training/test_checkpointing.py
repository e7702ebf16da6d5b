"""Selective checkpointing runs what the plan says, and leaves the gradients as they are."""

from collections import Counter

import torch

from layersim.measure.training.checkpointing import around_layers
from layersim.planning.modes import plan_of
from layersim.spec.request.options import make_request
from layersim.spec.request.parallelism import shard
from tests.blocks.small import HYBRID, random_sequences, randomised
from tests.blocks.training.steps import gradients, trainee

SELECTIVE = {"checkpoint": True, "checkpoint_policy": "selective"}


def recomputed(model, **options):
    plan = plan_of(make_request(model, mode="train", layers="all", **options))
    return [call for call in (*plan.calls, *plan.collectives) if call.phase == "recompute"]


def test_the_gradients_are_the_same_and_only_the_planned_calls_run_again():
    model, sequences, ran = randomised(trainee(shard(HYBRID), **SELECTIVE)), random_sequences(11, 5), []
    run = model.context.runner
    model.context.runner = lambda block, op, args: (ran.append((block, op.name)), run(block, op, args))[1]
    _, plain = gradients(model, sequences)
    forward = len(ran)
    _, selective = gradients(model, sequences, around_layers(model.options, model.context))
    torch.testing.assert_close(selective, plain, rtol=0, atol=0)
    assert ran[2 * forward :] == [(call.block, call.op) for call in recomputed(HYBRID, **SELECTIVE)]


def test_attention_and_every_second_projection_are_kept():
    again = recomputed("llama31-8b", checkpoint_policy="selective", tp=2)
    # Those of the output and down projections, and not those of q, k and v or of the gate and up projections.
    assert Counter(call.shape["inputs"] for call in again if "linear" in call.op) == {2048: 32, 7168: 32}
    assert {call.op for call in again if "linear" not in call.op} == {"rotary", "norm", "swiglu", "all_reduce"}


def test_fp8_projections_all_run_again():
    full, selective = (recomputed("llama31-8b", checkpoint_policy=p, dtype="fp8-row") for p in ("full", "selective"))
    assert selective == [call for call in full if call.op != "attention"]


def test_the_sum_of_a_kept_result_is_kept_too():
    again = recomputed("qwen35-9b", checkpoint_policy="selective", tp=2)
    # In a GDN layer, the two projections that end a block are the third and the fifth.
    assert Counter(call.block for call in again if call.op == "all_reduce") == {"attention": 8, "mlp": 8}
