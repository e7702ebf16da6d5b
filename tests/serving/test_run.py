"""Whole runs on the made-up times of `made_up.py`."""

from dataclasses import replace
from statistics import fmean

import pytest

from layersim import LayersimError
from layersim.measure.workers.worker import quiet
from layersim.serving.run import requests_of, run_stream, with_what_if
from layersim.spec.cards import GIB
from layersim.spec.request.decoding import Lengths, Stream
from tests.serving.made_up import TOKEN_BYTES, WEIGHT_BYTES, serving_setup

pytestmark = pytest.mark.usefixtures("evaluated")
ALONE = {"input": 200, "output": 11, "concurrency": 1, "requests": 3}
PREFILL_MS = 5 + 20 + 1
DECODE_MS = 5 + 0.1 + 1 + 0.205
"""The contexts of 201 to 210 tokens are all priced at 205."""


def run(**options):
    return run_stream(serving_setup(**options), quiet)


def test_one_user_waits_for_a_prefill_and_then_for_each_decode_step():
    result = run(**ALONE)
    served, request_ms = result.serving, PREFILL_MS + 10 * DECODE_MS
    assert (served.ttft_ms, served.ttft_p99_ms) == pytest.approx((PREFILL_MS, PREFILL_MS))
    assert (served.tpot_ms, served.tpot_p99_ms) == pytest.approx((DECODE_MS, DECODE_MS))
    assert (served.output_tokens_per_s, result.tokens_per_s_per_gpu) == pytest.approx([11e3 / request_ms] * 2)
    assert (served.prefill_steps, served.decode_steps, served.output_tokens) == (3, 30, 33)
    assert result.phases_ms == pytest.approx({"prefill": 3 * PREFILL_MS, "decode": 30 * DECODE_MS})
    assert {row.phase: row.calls for row in result.ops if row.block == "head"} == {"prefill": 3, "decode": 30}
    assert result.warnings == ()


def test_two_users_share_a_mixed_step():
    served = run(input=200, output=3, concurrency=2, requests=2).serving
    # 200 + 56 prompt tokens; the other 144 beside one decode; two decodes; one decode. Each context counts as 201.
    steps_ms = 6 + 25.6, 6 + 14.5 + 0.201, 6 + 0.2 + 0.402, 6 + 0.1 + 0.201
    assert served.ttft_ms == pytest.approx(fmean([steps_ms[0], sum(steps_ms[:2])]))
    assert served.tpot_ms == pytest.approx(fmean([sum(steps_ms[1:3]) / 2, sum(steps_ms[2:]) / 2]))
    assert served.output_tokens_per_s == pytest.approx(6e3 / sum(steps_ms))


def test_a_long_output_is_priced_at_its_growing_context_from_a_few_steps(evaluated):
    served = run(input=100, output=5001, concurrency=1, requests=1).serving
    assert served.tpot_ms == pytest.approx(6.1 + 0.001 * fmean(range(101, 5101)))
    assert len(evaluated) == len({(each.mode, each.seqlens) for each in evaluated}) <= 6


def test_a_prefix_shortens_the_prefill_and_not_the_context():
    served = run(**ALONE, prefix=150).serving
    assert (served.ttft_ms, served.tpot_ms) == pytest.approx((5 + 5 + 1, DECODE_MS))


def test_drafts_take_fewer_and_longer_steps_and_add_a_layer_to_the_prefill():
    served = run(**ALONE, draft=2, accepted=2.5).serving
    assert (served.ttft_ms, served.tpot_ms) == pytest.approx((25 * 5 / 4 + 1, (DECODE_MS + 0.2) / 2.5))


def test_one_output_token_needs_no_decode_step(evaluated):
    served = run(**ALONE | {"output": 1}).serving
    assert (served.tpot_ms, served.user_tokens_per_s, served.decode_steps) == (None, None, 0)
    assert {each.mode for each in evaluated} == {"prefill"}


def test_a_slow_host_sets_the_pace_of_decode_steps(tmp_path):
    (preset := tmp_path / "hosted.yaml").write_text("engine: vllm\nbackends: {}")
    result = run(**ALONE, preset=preset, host_us=1000)
    # For a dense model, vLLM's host does the work of 14 launches in a decode step, and of 0.3 for each token.
    assert result.serving.tpot_ms == pytest.approx(14.3)
    assert result.phases_ms["decode"] == pytest.approx(30 * DECODE_MS)
    assert result.serving.host_bound_ms == pytest.approx(result.step_ms - result.total_ms)


def test_a_busy_servers_rows_add_up_to_its_duration():
    result = run(input="50-400", output="1-60", concurrency=6, requests=30)
    assert result.total_ms == pytest.approx(result.serving.duration_ms)
    assert result.serving.ttft_p99_ms > result.serving.ttft_ms


@pytest.mark.parametrize(("rate", "overloaded"), [(0.01, False), (1000, True)])
def test_a_rate_that_the_server_cannot_follow_is_warned_about(rate, overloaded):
    result = run(input=200, output=2, rate=rate, requests=8)
    assert any("does not keep up" in warning for warning in result.warnings) == overloaded
    assert (result.serving.ttft_ms == pytest.approx(PREFILL_MS)) != overloaded


def test_requests_beyond_the_caches_queue_and_are_preempted():
    result = run(input=100, output=61, concurrency=8, requests=8, cache_tokens=500)
    served = result.serving
    assert (served.max_concurrency, served.most_running, served.output_tokens) == (500 // 160, 500 // 112, 8 * 61)
    assert served.preemptions > 0
    assert any("the caches hold 3 of the longest requests" in warning for warning in result.warnings)
    assert result.memory_gib.weights * GIB == WEIGHT_BYTES
    assert 480 <= result.memory_gib.kv * GIB / TOKEN_BYTES <= 500


def test_a_request_fits_if_all_but_its_last_token_do():
    lone = {"input": 100, "concurrency": 2, "requests": 2, "cache_tokens": 160}
    assert run(**lone, output=61).serving.max_concurrency == 1
    with pytest.raises(LayersimError, match="a request of 162 tokens can never fit"):
        run(**lone, output=62)


def test_a_request_far_beyond_the_caches_is_refused_before_any_step(evaluated):
    with pytest.raises(LayersimError, match=r"1,001,024 tokens can never fit: its caches need 1\.0 GiB.* --tp"):
        run(input=10**6, output=1024, concurrency=1, cache_tokens=1000)
    assert evaluated == []


def test_a_what_if_runs_the_stream_again_without_new_steps(evaluated):
    setup = serving_setup(**ALONE)
    before, steps = run_stream(setup, quiet), len(evaluated)
    after = with_what_if(setup, before, {"linear": 2})
    assert (after.serving.ttft_ms, after.serving.tpot_ms) == pytest.approx((PREFILL_MS / 2, 6.1 / 2 + 0.205))
    assert after.what_if.speedup == pytest.approx(before.serving.duration_ms / after.serving.duration_ms)
    decode_only = with_what_if(setup, before, {"attention_decode": 5}).serving
    assert (decode_only.ttft_ms, decode_only.tpot_ms) == pytest.approx((PREFILL_MS, 6.1 + 0.041))
    assert len(evaluated) == steps


def test_a_stream_is_seeded_and_its_lengths_do_not_depend_on_its_arrivals():
    def drawn(stream, seed):
        return [(each.prompt_tokens, each.output_tokens, each.arrived_ms) for each in requests_of(stream, seed)]

    at_rate = Stream(Lengths(5, 9), Lengths(1, 2), 4000, 8192, rate=50)
    prompts, outputs, arrivals_ms = zip(*drawn(at_rate, 0), strict=True)
    assert (set(prompts), set(outputs)) == ({5, 6, 7, 8, 9}, {1, 2})
    assert arrivals_ms[-1] == pytest.approx(4000 / 50 * 1e3, rel=0.05)
    assert drawn(at_rate, 0) == drawn(at_rate, 0) != drawn(at_rate, 1)
    assert drawn(replace(at_rate, rate=None, concurrency=4), 0) == list(zip(prompts, outputs, [0] * 4000, strict=True))
