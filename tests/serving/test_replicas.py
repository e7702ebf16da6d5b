import json
from functools import partial

import pytest

import layersim
from layersim import LayersimError
from layersim.report.markdown import render_markdown
from layersim.serving.batch import ServedRequest
from layersim.serving.replicas import shares_of
from layersim.spec.datasheets import network_bytes_per_s
from layersim.spec.results.saved import read_result

estimate = partial(layersim.simulate, "qwen35-2b", gpu="h200")
serve = partial(estimate, mode="serve", input=128, output=8, chunk=128)


@pytest.mark.parametrize("mode", ["prefill", "decode"])
def test_replicas_of_a_step_multiply_its_rate_and_exchange_nothing(mode):
    one, many = (estimate(mode=mode, seqlens=512, batch=2, dp=dp) for dp in (1, 16))
    assert (many.ops, many.memory_gib, many.warnings, many.gpus) == (one.ops, one.memory_gib, one.warnings, 16)
    assert many.tokens_per_s == pytest.approx(16 * one.tokens_per_s)
    assert many.tokens_per_s_per_gpu == pytest.approx(one.tokens_per_s_per_gpu)
    assert "on each of 16 replicas" in render_markdown(many)
    if mode == "decode":
        assert f"{1e3 / one.step_ms:,.0f} for each sequence" in render_markdown(many)


def test_replicas_share_a_stream(tmp_path):
    one, three = serve(concurrency=2), serve(concurrency=6, dp=3)
    assert three.ops == one.ops
    assert three.tokens_per_s_per_gpu == pytest.approx(one.tokens_per_s_per_gpu)
    for name, factor in {"ttft_ms": 1, "tpot_ms": 1, "output_tokens_per_s": 3, "max_concurrency": 3}.items():
        assert getattr(three.serving, name) == pytest.approx(factor * getattr(one.serving, name))
    (path := tmp_path / "run.json").write_text(json.dumps(three.to_dict()))
    assert read_result(path) == three

    alone, uneven = serve(concurrency=1), serve(concurrency=3, dp=2)
    assert uneven.serving.ttft_ms == pytest.approx((2 * one.serving.ttft_ms + alone.serving.ttft_ms) / 3)
    assert uneven.step_ms == pytest.approx(one.step_ms)


@pytest.mark.parametrize("concurrency", [None, 4, 7])
def test_every_request_goes_to_one_replica(concurrency):
    requests = [ServedRequest(1 + number, 1) for number in range(23)]
    shares = [share for group in shares_of(requests, concurrency, 3) for share in group]
    assert sorted(each.prompt_tokens for share in shares for each in share.requests) == list(range(1, 24))
    assert sum(share.concurrency or 0 for share in shares) == (concurrency or 0)


def test_an_idle_replica_and_an_unused_network_are_refused():
    with pytest.raises(LayersimError, match="--concurrency 4 or more"):
        serve(concurrency=3, dp=4)
    with pytest.raises(LayersimError, match="replicas exchange nothing"):
        estimate(dp=16, inter_node_bandwidth=50)


def test_the_cards_network_rate_is_assumed_and_named():
    assumed, given = (layersim.simulate("qwen35-122b", tp=16, gpu="h200", inter_node_bandwidth=x) for x in (None, 50))
    assert assumed.ops == given.ops
    (warning,) = set(assumed.warnings) - set(given.warnings)
    assert "50 GB/s" in warning
    assert [network_bytes_per_s(card) for card in ("h100", "b200", "a100")] == [50e9, 100e9, 25e9]
