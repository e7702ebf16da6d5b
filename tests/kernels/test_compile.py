"""Each kernel compiles for Hopper with the arguments that its wrapper passes. No GPU is needed."""

import re
from functools import cached_property, partial

import pytest
import torch

from layersim.backends import find_backend
from layersim.ops import OPS
from layersim.spec.calls import Shape
from tests.kernels import producers
from tests.kernels.cases import decode_backend, experts, gdn_step, projection, router
from tests.ops.compare import sampler

triton = pytest.importorskip("triton")

POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.float8_e4m3fn: "*fp8e4nv"}
# One rank of qwen35-122b at TP 4.
CASES = [
    ("norm", Shape.of(3, hidden=3072, residual=True, zero_centered=True)),
    ("norm", Shape.of(3, hidden=3072, residual=False, zero_centered=False)),
    ("swiglu", Shape.of(3, width=256)),
    ("gated_norm", Shape.of(3, heads=16, dim=128)),
    ("moe_sum", Shape.of(3, hidden=3072, top_k=8, shared=True)),
    ("moe_sum", Shape.of(3, hidden=3072, top_k=8, shared=False)),
    ("gdn_inputs", Shape.of(3, key_heads=4, key_dim=128, value_heads=16, value_dim=128)),
    ("norm_fp8", Shape.of(3, hidden=4096, residual=True, zero_centered=True, by_row=False, by_block=True, keep=True)),
    ("swiglu_fp8", Shape.of(3, width=6144, by_row=True, by_block=False)),
]


class Launch:
    """It is compiled only if a test looks at more than its name."""

    def __init__(self, name, compile):
        self.name, self._compile = name, compile

    @cached_property
    def _compiled(self):
        return self._compile()

    def __getattr__(self, name):
        return getattr(self._compiled, name)


@pytest.fixture
def launches(monkeypatch, tmp_path):
    """Compiles in place of each launch, with the alignment that a launch would find."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    compiled = []

    def compile_only(kernel, *args, grid, warmup, **options):
        signature, constants, aligned = {}, {}, {}
        for position, (parameter, arg) in enumerate(zip(kernel.params, args, strict=True)):
            if parameter.is_constexpr or arg is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", arg
            elif isinstance(arg, torch.Tensor):
                signature[parameter.name] = POINTERS[arg.dtype]
                aligned[(position,)] = [["tt.divisibility", 16]] if arg.data_ptr() % 16 == 0 else []
            elif hasattr(arg, "block_shape"):
                layout = f",{arg.layout!r}" if kernel.is_gluon() else ""
                signature[parameter.name] = f"tensordesc<{POINTERS[arg.base.dtype][1:]}{arg.block_shape}{layout}>"
            else:
                signature[parameter.name] = {int: "i32", float: "fp32"}[type(arg)]
        source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, aligned)
        compiled.append(Launch(kernel.__name__, partial(triton.compile, source, GPUTarget("cuda", 90, 32), options)))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return compiled


def assert_wide_accesses(kernel):
    assert kernel.asm["cubin"]
    assert re.search(r"\.target sm_90", kernel.asm["ptx"])
    assert re.search(r"ld\.global\S*\.v4\.b32", kernel.asm["ptx"])
    assert re.search(r"st\.global\S*\.v4\.b32", kernel.asm["ptx"])


@pytest.mark.parametrize(("op", "shape"), CASES, ids=[op for op, _ in CASES])
def test_a_backend_is_one_kernel_with_its_stated_name_and_16_byte_accesses(launches, op, shape):
    backend = find_backend(op, "triton")
    assert backend.why_not_shapes([shape]) is None
    backend.run(*OPS[op].sample(shape, sampler(torch.bfloat16)))
    (kernel,) = launches
    assert backend.kernels == (kernel.name,)
    assert_wide_accesses(kernel)


def test_the_convs_rows_do_not_pass_through_shared_memory(launches):
    args = OPS["conv"].sample(Shape.of(3, (3,), channels=3072, width=4), sampler(torch.bfloat16))
    find_backend("conv", "triton").run(*args)
    assert [(kernel.name, kernel.metadata.shared) for kernel in launches] == [("layersim_conv", 0)]


def test_the_sort_compiles(launches):
    from layersim.kernels.expert_rows import sorted_rows

    sorted_rows(torch.empty(3, 2, dtype=torch.int32), 0, 4, 128)
    assert [bool(kernel.asm["cubin"]) for kernel in launches] == [True, True]


@pytest.mark.parametrize("width", [256, 512])
def test_the_experts_use_the_tensor_cores_and_fit_shared_memory(launches, width):
    shape = Shape.of(200, hidden=512, width=width, experts=4, held=4, top_k=2)
    find_backend("moe", "triton").run(*OPS["moe"].sample(shape, sampler(torch.bfloat16)))
    assert [kernel.name for kernel in launches[2:]] == ["layersim_experts_up", "layersim_experts_down"]
    for kernel in launches[2:]:
        assert "wgmma" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= 227 * 1024


@pytest.mark.parametrize(
    ("op", "tokens", "width", "second"),
    [
        ("moe+moe_sum", 50, 256, "queued"),
        ("moe+moe_sum", 3, 256, "narrow"),
        ("moe+moe_sum", 3, 64, "wide"),
        ("moe_fp8+moe_sum", 3, 128, "narrow"),
    ],
)
def test_summed_experts_add_16_bytes_at_a_time(launches, op, tokens, width, second):
    _, shape = experts(op, tokens, 512, width, 2, 2, 2, shared=False)
    backend = find_backend(op, "triton")
    backend.run(*OPS[op].sample(shape, sampler(torch.bfloat16)))
    up, down = launches[2:]
    assert (*backend.kernels, down.name) == (up.name.removesuffix("_queued"), f"layersim_experts_{second}_down")
    assert re.search(r"(atom|red)\.global\S*\.v8\.bf16", down.asm["ptx"])
    # The plain first GEMM is that of the test above.
    for kernel in (down,) if up.name == "layersim_experts_up" else (up, down):
        assert "wgmma" in kernel.asm["ptx"]
        assert kernel.metadata.shared * (2 if "narrow" in kernel.name else 1) <= 226 * 1024


def test_the_backward_gemms_use_the_tensor_cores_and_fit_shared_memory(launches):
    from layersim.kernels.backward.expert_gather import activate_backward
    from layersim.kernels.backward.expert_scatter import scatter
    from layersim.kernels.backward.expert_weights import weight_gradient
    from layersim.kernels.expert_choices import Choices

    tokens, rows, down, gate_up = (
        torch.empty(size, dtype=torch.bfloat16) for size in ((4, 512), (8, 256), (1, 512, 128), (1, 256, 512))
    )
    order, tiles, bounds = (torch.empty(size, dtype=torch.int32) for size in (8, (1, 3), 2))
    activate_backward(tokens, down, torch.empty(4, 2), rows, Choices(order, tiles))
    weight_gradient(rows, tokens, order, bounds, transposed=False)
    scatter(rows, gate_up, Choices(order, tiles), transposed=False)
    for kernel, programs_on_an_sm in zip(launches, (2, 3, 1), strict=True):
        assert "wgmma" in kernel.asm["ptx"]
        assert kernel.metadata.shared * programs_on_an_sm <= 227 * 1024


DECODE_CASES = [
    (*projection("linear+swiglu", 16, 128, 512), 1),
    (*router(1, 1024, 32, 8), 2),
    (*experts("moe", 1, 256, 256, 2, 2, 2), 2),
    (*experts("moe", 20, 256, 32, 2, 2, 2), 2),
    (*gdn_step(1, 0, 1, 32, 4, 32), 1),
]


@pytest.mark.parametrize(("op", "shape", "count"), DECODE_CASES, ids=str)
def test_a_decode_backend_launches_its_stated_kernel_and_fits_shared_memory(launches, op, shape, count):
    backend = find_backend(op, decode_backend(op))
    backend.run(*OPS[op].sample(shape, sampler(torch.bfloat16)))
    assert len(launches) == count
    assert launches[0].name in backend.kernels
    assert max(kernel.metadata.shared for kernel in launches) <= 227 * 1024


@pytest.mark.parametrize("shape", ["decode", "prefill"])
def test_a_producer_is_one_kernel_that_rounds_once_to_e4m3(launches, shape):
    from layersim.kernels.padded_norm_fp8 import padded_norm_fp8
    from layersim.kernels.padded_swiglu_fp8 import padded_swiglu_fp8

    padded_norm_fp8(*producers.norm_arguments(*producers.SHAPES[shape]))
    padded_swiglu_fp8(*producers.swiglu_arguments(*producers.SHAPES[shape]))
    assert len(launches) == 2
    for kernel in launches:
        assert "cvt.rn.satfinite.e4m3x2.f32" in kernel.asm["ptx"]


def test_the_fused_example_is_one_kernel_that_keeps_its_rows_in_registers(launches):
    from examples.fused_conv_gdn import conv_gdn_inputs

    heads = {"key_heads": 4, "value_heads": 16, "key_dim": 128, "value_dim": 128}
    sizes = {"conv.channels": 3072, "conv.width": 4} | {f"gdn_inputs.{name}": size for name, size in heads.items()}
    conv_gdn_inputs(*OPS["conv+gdn_inputs"].sample(Shape.of(3, (3,), **sizes), sampler(torch.bfloat16)))
    (kernel,) = launches
    assert kernel.metadata.shared == 0
    assert re.search(r"ld\.global\S*\.v2\.b32", kernel.asm["ptx"])
