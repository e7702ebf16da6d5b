import pytest

from layersim.spec.errors import LayersimError
from layersim.trace.attribute import Event, Span, Step
from layersim.trace.replay import match_replay

EAGER = Step(
    "prefill",
    (
        Span("mlp", "linear", (Event("Memset (Device)", 9), Event("gemm", 9))),
        Span("mlp", "view", ()),
        Span("mlp", "concat", (Event("Memcpy DtoD (Device -> Device)", 9),)),
        Span("head", "linear", (Event("gemm", 9),)),
    ),
    (),
)


def replay(*names):
    return Step("graph", (), tuple(Event(name, index + 1) for index, name in enumerate(names)))


def test_a_replays_own_times_go_to_the_calls_in_order():
    step = match_replay(EAGER, replay("Memset (Unknown)", "gemm", "memcpy32_post", "gemm"))
    assert [(span.block, [event.ms for event in span.events]) for span in step.spans] == [
        *(("mlp", times) for times in ([1, 2], [], [3])),
        ("head", [4]),
    ]
    assert step.unattributed == ()


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (("memset32", "other", "memcpy128", "gemm"), "kernel 1 is other, but the eager step's is gemm"),
        (("memset32", "gemm", "memcpy128"), "the graph ran 3 kernels, but the eager step ran 4"),
    ],
)
def test_a_mismatch_is_an_error(names, cause):
    with pytest.raises(LayersimError, match=cause):
        match_replay(EAGER, replay(*names))
