"""The estimator against made-up cards, whose true times are known everywhere."""

import math

import pytest

from layersim import LayersimError
from layersim.backends import find_backend
from layersim.estimate.estimator import Estimator
from layersim.ops import OPS
from layersim.ops.occupancy import makespan
from layersim.spec.calls import Call, Shape
from layersim.spec.request.values import Values
from tests.estimate.made_up import CARD, linear, point, sample

TOKENS = (128, 512, 2048, 8192, 32768)


def gemm_ms(shape):
    return 0.004 + OPS["linear"].flops(shape) / 7e11


def gemms(law=gemm_ms, **traits):
    day = traits.pop("day", 1)
    shapes = [linear(tokens, outputs=outputs) for tokens in TOKENS for outputs in (1024, 4096, 16384)]
    return [point(sample(shape, law(shape), **traits), day=day) for shape in shapes]


def estimate(points, shape, op="linear", backend="torch"):
    step = Estimator(CARD, points).step([Call("b", op, shape)], {("b", op): backend}, Values())
    return step.calls[0]


@pytest.mark.parametrize(
    ("shape", "extrapolated"),
    [(linear(2048), False), (linear(5000), False), (linear(100_000), True), (linear(2048, outputs=6000), True)],
)
def test_a_known_law_is_recovered_and_what_lies_outside_the_samples_is_marked(shape, extrapolated):
    found = estimate(gemms(), shape)
    assert found.ms == pytest.approx(gemm_ms(shape), rel=0.01)
    assert found.extrapolated == extrapolated
    assert sum(kernel.ms for kernel in found.kernels) == pytest.approx(found.ms)


def test_an_extrapolation_is_no_more_efficient_than_the_best_sample():
    def roofline_ms(shape):
        return OPS["linear"].roofline_ms(shape, CARD)

    # These samples are all bound by arithmetic, so their trend knows nothing of reading the weights.
    shapes = [linear(tokens, outputs=outputs) for tokens in TOKENS[2:] for outputs in (2048, 4096, 8192, 16384)]
    times = [1.25 * roofline_ms(each) * (1 + 0.1 * (each.tokens < 32768)) + 0.001 for each in shapes]
    short = linear(1, outputs=65536)
    found = estimate([point(sample(*each)) for each in zip(shapes, times, strict=True)], short)
    assert found.ms >= 1.25 * roofline_ms(short)


def test_a_call_whose_launches_are_known_does_not_take_those_of_another_shape():
    def launches(tokens):
        call = Call("b", "linear", linear(tokens), launches=12)
        (found,) = Estimator(CARD, gemms()).step([call], {("b", "linear"): "torch"}, Values()).calls
        return sum(kernel.calls for kernel in found.kernels)

    assert (launches(2048), launches(3000)) == (3, 12)


def test_a_width_with_bad_tiles_keeps_its_own_efficiency_between_its_samples():
    def law(shape):
        return gemm_ms(shape) * (1.5 if shape["outputs"] == 4096 else 1)

    for shape in (linear(4000), linear(4000, outputs=16384)):
        assert estimate(gemms(law), shape).ms == pytest.approx(law(shape), rel=0.06)


def test_the_error_follows_how_well_samples_predict_each_other():
    def erratic(shape):
        return gemm_ms(shape) * (1.3 if TOKENS.index(shape.tokens) % 2 else 1)

    smooth, rough = (estimate(gemms(law), linear(4000)) for law in (gemm_ms, erratic))
    assert smooth.error_ms < 0.01 * smooth.ms
    assert rough.error_ms > 0.1 * rough.ms


def test_fewer_tokens_than_any_sample_are_less_sure_than_as_many_more():
    fewer, more = (estimate(gemms(), linear(tokens)) for tokens in (128 // 8, 32768 * 8))
    assert fewer.error_ms / fewer.ms > 0.3 > more.error_ms / more.ms


def test_attention_follows_the_sum_of_squares_and_the_prefix():
    def shape(lengths, prefix=0):
        return Shape.of(sum(lengths), lengths, (prefix, *[0] * (len(lengths) - 1)), heads=8, kv_heads=1, head_dim=256)

    def law(of):
        return 0.01 + 1e-8 * sum(n * n / 2 + n * p for n, p in zip(of.lengths, of.prefixes, strict=True))

    shapes = [shape((n,) * count) for n in TOKENS for count in (1, 2, 8)] + [shape((2048,), 8192)]
    points = [point(sample(each, law(each), "attention")) for each in shapes]
    for unseen in (shape((9000, 2500, 700, 33)), shape((3000,), 20000)):
        assert estimate(points, unseen, "attention").ms == pytest.approx(law(unseen), rel=0.02)


def test_versions_are_not_mixed_and_one_new_run_does_not_displace_a_calibration():
    old, lone = gemms(), point(sample(linear(2048), 9.0, version="2.0"), day=2)
    assert estimate([*old, lone], linear(2048)).ms == pytest.approx(9.0)
    far_apart = [point(sample(linear(tokens), 9.0, version="2.0"), day=2) for tokens in (128, 32768)]
    between = estimate([*old, *far_apart], linear(4000))
    assert (between.series.version, between.ms) == ("1.0", pytest.approx(gemm_ms(linear(4000)), rel=0.01))


def test_a_backend_or_a_gate_setting_without_data_is_not_borrowed():
    shape = Shape.of(128, (128,), key_heads=4, value_heads=16, key_dim=128, value_dim=128)
    points = [point(sample(shape, 1.0, "gdn", name, values="init")) for name in ("flash_qla", "flashinfer")]
    estimator = Estimator(CARD, points)
    assert "no measurements of it on Toy GPU" in estimator.why_not(find_backend("gdn", "fla"), Values())
    assert "with 'none'" in estimator.why_not(find_backend("gdn", "flash_qla"), Values("none"))
    assert estimator.why_not(find_backend("gdn", "flashinfer"), Values("none")) is None
    many = Shape.of(128, (16,) * 8, **dict(shape.dims))
    with pytest.raises(LayersimError, match="have not been measured"):
        estimate(points, many, "gdn", "flashinfer")


def test_kernels_that_training_never_measured_ask_for_a_training_calibration():
    with pytest.raises(LayersimError, match=r"not been measured.*`layersim calibrate --mode train`"):
        Estimator(CARD, gemms(), "train").surface(find_backend("linear", "torch"), Values(), [linear(128)])


def test_a_time_taken_at_a_low_clock_is_corrected_by_the_measured_sensitivity():
    def throttled(shape):
        ms = gemm_ms(shape)
        return point(sample(shape, ms * 1.25**0.6, clock_mhz=1600, rested_ms=ms), rested_clock_mhz=2000)

    # Every stored step waited for the host, so the estimate is at the full clock.
    points = [throttled(linear(tokens, outputs=outputs)) for tokens in TOKENS for outputs in (1024, 4096, 16384)]
    assert estimate(points, linear(8192)).ms == pytest.approx(gemm_ms(linear(8192)), rel=0.01)


@pytest.mark.parametrize(
    ("lengths", "copies", "expected"),
    [([100], 16, 100), ([100], 133, 200), ([100, 10, 10], 66, 100), ([10, 10, 100], 66, 110)],
)
def test_makespan(lengths, copies, expected):
    assert math.isclose(makespan(lengths, copies), expected)


@pytest.mark.parametrize(
    ("outputs", "tokens", "extrapolated"), [(3000, 600, False), (5000, 600, True), (3000, 99999, True)]
)
def test_an_unmeasured_width_is_interpolated_between_near_ones(outputs, tokens, extrapolated):
    shapes = [linear(count, outputs=width) for count in TOKENS for width in (2048, 4096)]
    found = estimate([point(sample(shape, gemm_ms(shape))) for shape in shapes], linear(tokens, outputs=outputs))
    assert found.extrapolated == extrapolated
