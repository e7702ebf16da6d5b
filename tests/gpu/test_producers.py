import pytest

from tests.kernels import producers

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("shape", producers.SHAPES)
@pytest.mark.parametrize("check", [producers.check_norm, producers.check_swiglu])
def test_a_producer_matches_the_eager_formula_and_zeroes_its_padding(check, shape):
    pytest.importorskip("triton")
    check(*producers.SHAPES[shape], device="cuda")
