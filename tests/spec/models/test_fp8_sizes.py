import pytest

from layersim.spec.errors import LayersimError
from layersim.spec.models.fp8_sizes import padding_notes
from layersim.spec.models.precision import Precision
from layersim.spec.request.options import make_request
from tests.hf_configs import imported


@pytest.mark.parametrize(
    ("size", "first_broken", "dimension"),
    [
        ("397b", 16, "an expert width of 64"),
        ("122b", 16, "an expert width of 64"),
        ("35b", 8, "an expert width of 64"),
        ("4b", 16, "an MLP width of 576"),
        ("0.8b", 8, "an MLP width of 448"),
    ],
)
def test_a_split_that_breaks_the_blocks_is_refused_with_the_ways_out(size, first_broken, dimension):
    assert make_request(f"qwen35-{size}", tp=first_broken // 2, dtype="fp8").dtype == "fp8"
    assert make_request(f"qwen35-{size}", tp=first_broken, dtype="fp8-row").dtype == "fp8-row"
    with pytest.raises(
        LayersimError, match=f"{dimension}; use --tp 1, .*{first_broken // 2}; or --dtype bf16, fp8-row"
    ):
        make_request(f"qwen35-{size}", tp=first_broken, dtype="fp8")


def test_expert_parallelism_is_offered_only_where_it_helps():
    with pytest.raises(LayersimError, match="--ep, which keeps experts whole"):
        make_request(imported("Qwen3-30B-A3B"), tp=4, dtype="fp8")
    with pytest.raises(LayersimError, match="a shared expert width of 64"):
        make_request("qwen35-35b", tp=8, ep=True, dtype="fp8")


def test_a_robot_model_is_padded_and_says_so():
    assert list(padding_notes(make_request("lingbot-vla", dtype="fp8").config, Precision("fp8"))) == [
        "fp8 pads vision.mlp from a width of 3,420 to 3,456",
        "fp8 pads action.mlp from a width of 2,752 to 2,816",
    ]
