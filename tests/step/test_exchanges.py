"""One rank's work, memory and traffic with expert ranks and context parallelism."""

import json
from functools import partial

import pytest
import torch

import layersim
from layersim import LayersimError
from layersim.backends.gathered_attention import Kernels, gathered_attention
from layersim.blocks.ranks.loads import forced_logits
from layersim.estimate import deepep, links
from layersim.measure.step.runners import PlainRunner
from layersim.measure.training.runners import TrainingPlainRunner
from layersim.ops import OPS
from layersim.ops.exchanges.experts import parts_reached
from layersim.ops.expert_loads import busiest_load
from layersim.planning.modes import plan_of
from layersim.report.markdown import render_markdown
from layersim.spec.calls import Shape
from layersim.spec.cards import CARDS
from layersim.spec.request.options import make_request
from layersim.spec.request.parallelism import Parallelism
from layersim.spec.request.values import Values
from layersim.spec.results.saved import read_result
from layersim.step import imbalance
from layersim.step.fusions import named_fusions
from tests.measure.ranks.exchanging import model_of
from tests.ops.compare import CPU, sampler

MODEL = "qwen35-397b"
EIGHT = {"dp": 8, "expert_ranks": 8}
CLAMPED = model_of({"type": "clamped_moe", "experts": 4, "top_k": 2, "width": 64}).model_copy(update={"hidden": 64})
estimate = partial(layersim.simulate, MODEL, gpu="h200")


def planned(model=MODEL, **options):
    return plan_of(make_request(model, **options))


def flops(plan, *ops):
    return sum(plan.repeats(call) * OPS[call.op].flops(call.shape) for call in plan.calls if call.op in ops)


def test_a_rank_runs_its_share_of_all_tokens_and_prices_the_exchange(tmp_path):
    result = estimate(**EIGHT)
    rows = {row.op: row for row in result.ops if row.collective}
    sizes = {"dispatch": ("all_gather", 2 * 4096 + 8 * 10), "combine": ("reduce_scatter", 2 * 4096)}
    assert set(rows) == set(sizes)
    for op, (collective, row_bytes) in sizes.items():
        assert rows[op].ms == pytest.approx(60 * links.collective_ms("h200", collective, 8, 8 * 8192 * row_bytes)[0])
    experts_bytes = 60 * 512 * 3 * 4096 * 1024 * 2
    assert result.memory_gib.weights * 2**30 == pytest.approx(planned().total.weight_bytes - 7 / 8 * experts_bytes)
    assert (result.gpus, result.tokens_per_s) == (8, pytest.approx(8 * 8192 / result.total_ms * 1e3))
    assert "TP 1, EP 8" in render_markdown(result)
    (path := tmp_path / "run.json").write_text(json.dumps(result.to_dict()))
    assert read_result(path) == result
    faster = estimate(**EIGHT, what_if={"dispatch": "2x"})
    assert faster.comm_ms == pytest.approx(result.comm_ms - rows["dispatch"].ms / 2)


@pytest.mark.parametrize("all2all", ["allgather_reducescatter", "deepep"])
def test_the_busiest_rank_has_more_than_the_mean_work(all2all):
    work = {name: flops(planned(**EIGHT, all2all=all2all, routing=name), "moe") for name in ("balanced", "random")}
    assert work["balanced"] == pytest.approx(flops(planned(), "moe"))
    assert 1.002 < work["random"] / work["balanced"] < 1.01


@pytest.mark.parametrize(("tokens", "ranks"), [(8, 8), (64, 2), (256, 16)])
def test_the_busiest_load_is_that_of_random_draws(tokens, ranks):
    ids = torch.rand(200, tokens, 64, generator=torch.Generator().manual_seed(0)).topk(6).indices.flatten(1)
    mean_load = torch.nn.functional.one_hot(ids // (64 // ranks), ranks).sum(1).amax(1).float().mean().item()
    assert busiest_load("random", tokens, 6, 64, ranks) == pytest.approx(mean_load / (tokens * 6 / ranks), rel=0.03)


def test_a_skewed_load_is_that_of_the_forced_routing():
    ids = forced_logits("skewed", torch.empty(4096, 256), 8, 32).topk(8).indices
    assert busiest_load("skewed", 4096, 8, 256, 8) == pytest.approx(8 * (ids < 32).float().mean().item(), rel=0.15)


@pytest.mark.parametrize("batch", [1, 8, 32])
def test_with_ep_a_rank_waits_for_the_one_that_reads_the_most_experts(batch):
    ids = torch.rand(400, batch, 512, generator=torch.Generator().manual_seed(0)).topk(10).indices.flatten(1)
    read = torch.zeros(400, 512).scatter(1, ids, 1.0).view(400, 8, 64).sum(2)
    expert_ms = 60 * 3 * 4096 * 1024 * 2 / 4.8e12 * 1e3
    result = estimate(tp=8, ep=True, mode="decode", batch=batch)
    [row] = (row for row in result.ops if row.op == "imbalance")
    assert row.collective and row.ms == pytest.approx((read.amax(1).mean() - read.mean()).item() * expert_ms, rel=0.1)
    assert "wait for the busiest expert rank" in render_markdown(result)


def test_fused_experts_wait_as_long_as_plain_ones():
    def wait_ms(plan):
        choice = {(call.block, call.op): "torch" for call in plan.calls}
        return sum(row.ms for row in imbalance.waiting_rows(plan, choice, CARDS["h200"], Values()))

    [fused] = named_fusions([plain := planned(tp=8, ep=True, seqlens=64)], {"moe+moe_sum": "torch"})
    assert "moe+moe_sum" in {call.op for call in fused.calls}
    assert wait_ms(fused) == wait_ms(plain) > 0


@pytest.mark.parametrize("options", [{}, {"ep": True, "routing": "balanced"}])
def test_ranks_with_equal_loads_do_not_wait(options):
    assert "imbalance" not in {row.op for row in estimate(tp=8, mode="decode", **options).ops}


@pytest.mark.parametrize(("all2all", "rows"), [("allgather_reducescatter", 2 * 4), ("deepep", 2 * 4 * 10 / 16)])
def test_the_padding_of_sequence_parallel_shares_reaches_no_expert(all2all, rows):
    plan = planned(tp=8, dp=2, expert_ranks=16, all2all=all2all, routing="balanced", mode="decode", batch=4)
    assert {call.shape.tokens for call in plan.calls if call.op == "moe"} == {rows}


@pytest.mark.parametrize(("all2all", "wasteful"), [("allgather_reducescatter", True), ("deepep", False)])
def test_a_note_says_when_the_trained_experts_keep_other_ranks_rows(all2all, wasteful):
    result = layersim.simulate("qwen3-30b", **EIGHT, all2all=all2all, mode="train", seqlens=4096, gpu="h200")
    assert any("a row for every choice" in note for note in result.notes) == wasteful


def test_sequence_parallelism_replaces_the_all_reduces():
    plan = planned(tp=4, dp=2, expert_ranks=8, seqlens=1001)
    assert {call.shape.tokens for call in plan.calls if call.op in ("norm", "route", "swiglu")} == {251}
    assert {call.shape["width"] for call in plan.calls if call.op == "swiglu"} == {1024}
    layer = [call.op for call in plan.collectives[2:6]]
    assert layer == ["scatter_rows", "dispatch", "combine", "gather_rows"]
    assert planned(tp=8, expert_ranks=8).calls == planned(tp=8, ep=True).calls


@pytest.mark.parametrize(
    ("mode", "tokens", "table_us"), [("prefill", 2048, [199.5, 352.6]), ("decode", 32, [18.3, 20.3])]
)
def test_deepep_takes_the_tables_times_and_adds_the_network(mode, tokens, table_us):
    work = {"mode": mode, "dtype": "fp8", "all2all": "deepep"} | {"batch" if mode == "decode" else "seqlens": tokens}
    dispatch, combine = planned(**EIGHT, **work).collectives[:2]
    found = [deepep.call_ms("h200", "sglang", call, None) for call in (dispatch, combine)]
    assert found == [(pytest.approx(us / 1e3), "interpolated") for us in table_us]
    wide = planned(dp=16, expert_ranks=16, **work).collectives[1]
    slow_ms, fast_ms = (deepep.call_ms("h200", "sglang", wide, rate)[0] for rate in (25e9, 50e9))
    crossing = 5 if mode == "decode" else 1 - 0.5**10
    assert slow_ms - fast_ms == pytest.approx(tokens * crossing * 8192 / 50e9 * 1e3, rel=1e-3)
    assert parts_reached(2, 4, 2) == pytest.approx(2 * 5 / 6)


def test_graphs_are_off_where_the_engine_cannot_use_them():
    decode = partial(estimate, **EIGHT, mode="decode", batch=8)
    eager = decode(all2all="deepep_high_throughput")
    assert eager.host.launches > eager.launches > 10 * decode(all2all="deepep").host.launches
    short = partial(estimate, preset="sglang", seqlens=512)
    spread = short(**EIGHT)
    assert spread.host.launches > spread.launches > short().host.launches


def test_context_parallel_ranks_share_the_attention_and_the_cache():
    whole, own = (planned("qwen35-35b", seqlens="128k", cp=cp) for cp in (1, 4))
    assert flops(own, "attention", "moe") == pytest.approx(flops(whole, "attention", "moe") / 4)
    assert flops(own, "gdn") == pytest.approx(2 * flops(whole, "gdn") / 4)
    assert (own.total.kv_bytes, own.total.weight_bytes) == (whole.total.kv_bytes / 4, whole.total.weight_bytes)


def test_context_parallel_ranks_lie_beyond_the_tp_ranks():
    result = layersim.simulate("qwen3-32b", tp=8, cp=2, seqlens="32k", gpu="h200")
    [row] = (row for row in result.ops if (row.op, row.block) == ("all_gather", "attention"))
    assert row.ms == pytest.approx(64 * 16384 * 2 * 128 * 2 / 50e9 * 1e3)
    assert (result.gpus, result.tokens_per_s) == (16, pytest.approx(32768 / result.total_ms * 1e3))
    assert any("50 GB/s" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    "options",
    [
        {"tp": 2, "dp": 2, "expert_ranks": 4, "mode": "decode", "draft": 1, "batch": 3},
        {"tp": 4, "expert_ranks": 4, "all2all": "deepep", "mode": "decode", "routing": "balanced"},
        {"dp": 4, "expert_ranks": 4, "all2all": "deepep", "dtype": "fp8-row", "routing": "skewed"},
        {"dp": 2, "expert_ranks": 2, "dtype": "fp8-tensor", "routing": "balanced"},
        {"tp": 2, "cp": 2, "expert_ranks": 4, "mode": "train"},
        {"model": CLAMPED, "dp": 2, "expert_ranks": 2, "dtype": "mxfp4"},
    ],
    ids=["drafts", "padding", "deepep", "fp8", "train", "mxfp4"],
)
def test_a_rank_that_runs_alone_makes_the_planned_calls(options):
    plan, seen = planned(**{"model": "tiny", "seqlens": 16} | options), []
    trains, values = plan.mode.name == "train", Values(routing=plan.rank.routing)
    model = plan.mode.build(plan.mode.context(plan.rank, CPU, values, plan.precision), plan.layers)
    with torch.no_grad():
        [(ids, batch)] = model.initialise().prepare(plan.seqlens)
    local = TrainingPlainRunner({(call.block, call.op): "torch" for call in plan.calls}) if trains else PlainRunner({})

    def runner(block, op, args):
        seen.append((op.name, op.shape(*args)))
        return local(block, op, args) if trains else op.reference(*args)

    model.context.runner = runner
    out = model(ids, batch)
    assert out.isfinite().all()
    assert [each for each in seen if each[0] in OPS] == [(call.op, call.shape) for call in plan.block_calls]
    if trains:
        out.backward()
        assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


def test_attention_in_blocks_equals_the_reference():
    aten = torch.ops.aten
    kernels = Kernels(
        lambda q, k, v, causal: aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal),
        lambda dy, q, k, v, causal, out, sums: aten._scaled_dot_product_flash_attention_for_cpu_backward(
            dy, q, k, v, out, sums, 0.0, causal
        ),
    )
    shape = Shape.of(23, (6, 17), (0, 20), heads=2, kv_heads=2, head_dim=16, gathered=True)
    *inputs, cache, batch = OPS["attention"].sample(shape, sampler())
    inputs = [x.clone().requires_grad_() for x in inputs]
    outs = gathered_attention(kernels, *inputs, batch), OPS["attention"].reference(*inputs, cache, batch)
    found, expected = ((out, *torch.autograd.grad(out, inputs, outs[1].detach())) for out in outs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_ranks_that_hold_the_same_weights():
    layout = Parallelism(tp=2, cp=2, dp=8, pp=2, expert_ranks=8)
    assert (layout.gpus, layout.joined_replicas, layout.linked("prefill").dp) == (64, 2, 2)
    assert [(each.tp, each.dp) for each in (layout.copies(), layout.copies(routed=True))] == [(2, 16), (8, 4)]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (MODEL, {"expert_ranks": 8}, "does not divide the 1 of --tp x --dp; give --dp 8"),
        (MODEL, {"dp": 6, "expert_ranks": 3}, "does not divide qwen35-397b's 512 experts; use 2"),
        (MODEL, {**EIGHT, "ep": True}, "give only one"),
        (MODEL, {"dp": 8, "all2all": "deepep"}, "add --expert-ranks"),
        (MODEL, {**EIGHT, "all2all": "deepep_low_latency"}, "at most 1,024 tokens"),
        (MODEL, {**EIGHT, "all2all": "deepep_low_latency", "mode": "train"}, "no backward pass"),
        (MODEL, {**EIGHT, "all2all": "deepep", "gpu": "l40s"}, "only for cards with NVLink"),
        ("qwen35-27b", EIGHT, "has none"),
        (MODEL, {"cp": 2, "mode": "decode"}, "not for --mode decode"),
        (MODEL, {"cp": 2, "chunk": 512}, "together with --chunk"),
        (MODEL, {"cp": 4, "seqlens": 1001}, "pad it to 1,008"),
        (MODEL, {"cp": 4, "seqlens": 8}, "pad it to 24"),
        (MODEL, {"cp": 2, "mixer": "dplr"}, "DPLR"),
        (MODEL, {"cp": 2, "mode": "train", "preset": "transformers"}, "preset transformers"),
        ("deepseek-v3", {"cp": 2, "mode": "train", "dtype": "bf16"}, "MLA"),
        ("pi0.5", {"cp": 2}, "robot model"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(model, options, message):
    with pytest.raises(LayersimError, match=message):
        layersim.simulate(model, **{"gpu": "h200"} | options)
