import pytest

from layersim import LayersimError
from layersim.spec.request.decoding import Drafts, Lengths, Stream
from layersim.spec.request.options import make_request, require_effect

SERVE, DECODE = {"mode": "serve"}, {"mode": "decode"}


def test_the_default_stream_is_8k_in_and_about_1k_out_to_32_users():
    assert make_request("tiny", **SERVE).stream == Stream(Lengths(8192, 8192), Lengths(820, 1228), 320, 8192, 32)


@pytest.mark.parametrize("text", ["1024-2048", "1k-2k", " 1,024 - 2,048 ", "1024\N{EN DASH}2048"])
def test_a_range_of_lengths_is_read(text):
    request = make_request("tiny", **SERVE, input=text, rate=2)
    assert (request.stream.input, request.stream.concurrency, request.seqlens) == (Lengths(1024, 2048), None, (2048,))


def test_acceptance_is_assumed_unless_it_is_given():
    assert make_request("tiny", **DECODE, draft=2).drafts == Drafts(2, 1 + 0.7 + 0.49, assumed=True)
    assert make_request("tiny", **DECODE, draft=2, accepted=3).drafts == Drafts(2, 3)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        *((SERVE | {name: 0}, f"--{name}.* must be from 1") for name in ("input", "output", "concurrency", "requests")),
        (SERVE | {"input": "0-5"}, "--input.* must be from 1"),
        (SERVE | {"output": -5}, "--output"),
        (SERVE | {"output": "5-"}, "--output"),
        (SERVE | {"input": "1-2-3"}, "--input"),
        (SERVE | {"input": "2k-1k"}, "the range is reversed; write 1024-2048"),
        (SERVE | {"input": 2**20 + 1}, "1,048,576"),
        (SERVE | {"requests": 20_001}, "20,000"),
        (SERVE | {"requests": 20_000, "chunk": 64}, "limit of 200,000 steps"),
        (SERVE | {"requests": 20_000, "output": "8k"}, "limit of 134,217,728 output tokens"),
        (SERVE | {"requests": 4}, "--requests 4 cannot keep --concurrency 32"),
        *((SERVE | {"rate": rate}, "--rate") for rate in (0, 1e-9, 1e9, float("nan"))),
        (SERVE | {"rate": 1, "concurrency": 1}, "give only one"),
        (SERVE | {"seqlens": 64}, "use --input and --concurrency"),
        (SERVE | {"batch": 2}, "use --input and --concurrency"),
        (SERVE | {"input": "64-128", "prefix": 64}, "--prefix 64 leaves nothing to compute of 64 tokens"),
        (SERVE | {"chunk": 2, "draft": 2}, "no room for a token and its 2 drafts"),
        *((DECODE | {name: 4}, "add --mode serve") for name in ("input", "output", "concurrency", "rate", "requests")),
        (DECODE | {"chunk": 64}, "a decode step is one pass"),
        (DECODE | {"draft": 9}, "--draft.* from 0 to 8"),
        (DECODE | {"accepted": 2}, "add --draft"),
        *((DECODE | {"draft": 2, "accepted": n}, "a step yields 1 to 3 tokens") for n in (0.5, 3.1)),
        (DECODE | {"kv_dtype": "int4"}, "fp8"),
        *(({"mode": mode, "draft": 1}, "add --mode decode") for mode in ("prefill", "train")),
        ({"mode": "train", "prefix": 4}, "--prefix is for inference"),
        ({"mode": "train", "kv_dtype": "fp8"}, "--kv-dtype is for inference"),
        *(
            (mode | {"mixer": mixer}, f"the recurrent kernel of {mixer} is not modelled")
            for mode in (DECODE, SERVE)
            for mixer in ("comba", "dplr")
        ),
    ],
)
def test_an_impossible_request_is_refused(options, reason):
    with pytest.raises(LayersimError, match=reason):
        make_request("tiny", **options)


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        ("llama31-8b", DECODE | {"draft": 1}, "MTP layer, and llama31-8b has none"),
        ("mamba2-2.7b", DECODE | {"kv_dtype": "fp8"}, "mamba2-2.7b has no attention"),
        *(("pi0", mode, "robot") for mode in (DECODE, SERVE)),
    ],
)
def test_an_option_that_the_model_has_no_use_for_is_refused(model, options, reason):
    with pytest.raises(LayersimError, match=reason):
        require_effect(options, [make_request(model, **options)])
