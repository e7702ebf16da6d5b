"""The comparison that the GPU test of the same name makes."""

from dataclasses import replace

import pytest

from layersim.backends import find_backend
from layersim.estimate.records import Sample
from layersim.spec.calls import Shape
from layersim.spec.cards import CPU
from layersim.spec.request.values import Values
from layersim.spec.results.step import KernelRow
from layersim.step.store_points import series_of
from tests.stored_kernels import difference, launched_names, plain_names, smallest_samples

FLASH = "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128, 128, 64, 4>, false>(Params)"
CUDNN = "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7_64x128x128_4x1x1_cga1x1x1_kernel0_0"
COPY = "void at::native::elementwise_kernel<128, 4, at::native::direct_copy_kernel_cuda>(int)"
SM90 = "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::"


def sample(*names, tokens=8, phase="", **changes):
    series = replace(series_of("swiglu", "torch", Values(), phase=phase), **changes)
    kernels = tuple(KernelRow(name, 1, 1.0) for name in names)
    return Sample(series, Shape.of(tokens, width=16), 1.0, kernels, 0, 0, 1)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (FLASH, FLASH.replace("128, 128, 64", "256, 64, 64")),
        (FLASH, FLASH[:60]),
        (CUDNN, CUDNN.replace("7_64x128", "3_128x128")),
        (COPY, "Memcpy DtoD (Device -> Device)"),
        ("triton_red_fused_add_mul_0", "triton_per_fused_add_mul_12"),
        ("nvjet_sm90_tst_128x256_64x4_2x1_v_bz_coopA_TNN", "nvjet_sm90_tst_64x8_64x16_4x1_v_bz_TNT"),
        ("kernel_cutlass_RMSNormKernel_object_at__o2048", "kernel_cutlass_RMSNormKernel_object_at__o4096"),
    ],
)
def test_tiles_and_numbering_do_not_count(one, other):
    assert plain_names([one]) == plain_names([other, "Memset (Device)"])


def test_different_kernels_keep_different_names():
    names = [FLASH, CUDNN, COPY, "triton_poi_fused_mul_0", "triton_poi_fused_mul_silu_0", "l2norm_fwd_kernel"]
    names += [f"{SM90}FlashAttnFwdSm90<int> > >(Params)", f"{SM90}FlashAttnBwdSm90<int> > >(Params)"]
    names += [f"void (anonymous namespace)::softmax_warp_{way}<float>(float*)" for way in ("forward", "backward")]
    assert len(plain_names(names)) == len(names)


def test_another_kernel_is_named_with_the_way_out():
    message = difference([sample(FLASH)], [CUDNN])
    assert "new: ['cudnn_generated" in message and "gone: ['pytorch_flash::flash_fwd_kernel']" in message
    assert "raise its `revision` and calibrate again" in message
    assert difference([sample(FLASH), sample(CUDNN)], [CUDNN]) is None


def test_an_added_copy_counts_in_a_prefill_only():
    assert difference([sample(FLASH)], [FLASH, COPY])
    assert difference([sample(FLASH, phase="forward")], [FLASH, COPY]) is None


def test_only_samples_of_this_version_and_revision_are_compared():
    backend, wanted, trained = find_backend("swiglu", "torch"), sample(), sample(tokens=4, phase="forward")
    stale = [sample(tokens=1, version="0.1"), sample(tokens=1, code="r99"), sample(tokens=1, phase="backward")]
    assert smallest_samples(backend, [*stale, sample(tokens=64), wanted, trained]) == [wanted]
    assert smallest_samples(backend, [*stale, trained]) == [trained]
    assert smallest_samples(backend, stale) == []


@pytest.mark.parametrize("phase", ["", "forward"])
def test_a_stored_call_is_made_again(phase):
    assert launched_names(sample(phase=phase), CPU) == ["cpu"]
