"""FP8 references against numbers worked out by hand, and against the producers' formulas."""

import pytest
import torch

from layersim.ops import OPS
from layersim.ops.fp8.padded import padded_rows
from layersim.ops.fp8.quantize import E4M3, Quantize, dequantized
from layersim.spec.calls import Shape
from layersim.spec.cards import CARDS
from tests.kernels import producers


def test_each_scaling_gives_a_scale_to_what_it_says():
    x = torch.zeros(2, 256)
    x[0, 5], x[0, 200], x[1, 130] = 896, -44.8, 4.48
    values, scales = Quantize.reference(x, None, "row")
    torch.testing.assert_close(scales, torch.tensor([[2.0], [0.01]]))
    assert values.float()[0, [5, 200]].tolist() == [448, -22]

    values, scales = Quantize.reference(x, None, "block")
    torch.testing.assert_close(scales, torch.tensor([[2.0, 0.1], [0.0, 0.01]]))
    assert scales.stride() == (1, 2)
    torch.testing.assert_close(dequantized(values, scales), x)

    values, scales = Quantize.reference(x, torch.tensor([[0.5]]), "tensor")
    assert values.float()[0, [5, 200]].tolist() == [448, -88]


def test_a_block_of_weights_has_its_own_scale():
    x, weight = torch.ones(1, 256).to(E4M3), torch.ones(256, 256).to(E4M3)
    scales = torch.tensor([[1.0, 2.0], [3.0, 4.0]]) / 128
    out = OPS["linear_fp8"].reference(x, torch.tensor([[1.0, 10.0]]), weight, scales, None, "block")
    assert out[0, [0, 127, 128, 255]].tolist() == [21, 21, 43, 43]


def test_fp8_arithmetic_has_half_the_roofline():
    shape, card = Shape.of(8192, inputs=8192, outputs=8192), CARDS["h200"]
    assert OPS["linear"].roofline_ms(shape, card) == pytest.approx(2 * OPS["linear_fp8"].roofline_ms(shape, card))


@pytest.mark.parametrize("shape", producers.SHAPES.values(), ids=producers.SHAPES)
def test_the_padded_ops_are_the_producers_formulas(shape):
    def norm(x, weight, gamma, beta, scale, out):
        OPS["padded_norm"].reference(x, None, None, weight, gamma, beta, 1e-6, False, scale, out)
        return out

    assert padded_rows(shape[1]) == shape[3]
    producers.check_norm(*shape, produce=norm)
    producers.check_swiglu(*shape, produce=lambda *args: OPS["padded_swiglu"].reference(*args) or args[-1])
