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


def test_a_side_streams_kernels_may_interleave_and_keep_their_whole_time():
    kernels = {"shared": ("gemm", "silu"), "route": ("top_k",), "moe": ("experts",), "head": ("gemm",)}
    starts_us = iter(range(5))
    spans = (Span("moe", op, tuple(Event(name, 9, next(starts_us)) for name in own)) for op, own in kernels.items())
    eager = Step("decode", tuple(spans), ())
    # Name, share of the busy time, start and duration. The experts start before their own stream's top-k has ended.
    ran = (
        Event("top_k", 2, 0, 2000),
        Event("gemm", 1, 500, 2500),
        Event("experts", 5, 1500, 6500),
        Event("silu", 0, 3000, 1000),
        Event("gemm", 3, 8000, 3000),
    )
    step = match_replay(eager, Step("graph", (), ran), side={0})
    assert [[event.ms for event in span.events] for span in step.spans] == [[2.5, 1], [2], [6], [3]]
    with pytest.raises(LayersimError, match="kernel 0 is top_k"):
        match_replay(eager, Step("graph", (), ran))
    with pytest.raises(LayersimError, match="the graph"):
        match_replay(eager, Step("graph", (), ran[:-1]), side={0})


def test_the_streams_launches_of_one_kernel_are_told_apart_by_their_grids():
    shared, router = Event("gemm", 9, 0, grid="[8, 1, 1]"), Event("gemm", 9, 1, grid="[2, 1, 1]")
    eager = Step("decode", (Span("moe", "linear", (shared,)), Span("moe", "linear", (router,))), ())
    ran = Event("gemm", 1, 0, 1000, router.grid), Event("gemm", 3, 10, 4000, shared.grid)
    step = match_replay(eager, Step("graph", (), ran), side={0})
    assert [span.events[0].ms for span in step.spans] == [4, 1]
