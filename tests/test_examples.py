import json

import pytest


def test_the_example_and_its_gradient_match_the_reference(shell):
    pytest.importorskip("triton")
    options = "--device", "cpu", "--mode", "train", "--backend", "swiglu=examples.my_kernels:trainable_swiglu"
    done = shell("verify", "tiny", *options, "--json", TRITON_INTERPRET="1")
    assert [verdict["status"] for verdict in json.loads(done.stdout)] == ["passed"]
