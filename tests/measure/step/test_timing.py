import pytest

from layersim.backends import find_backend
from layersim.measure.profiling import require_kernels
from layersim.measure.workers.faults import WorkerFault


def test_one_of_a_backends_own_kernels_proves_that_it_ran():
    gdn = find_backend("gdn", "flashinfer")
    require_kernels(gdn, iter(["exp_kernel", "kernel_cutlass_CPDeltaRulePrefillSm90"]))
    require_kernels(find_backend("gdn", "torch"), [])
    with pytest.raises(WorkerFault, match="it launched nothing"):
        require_kernels(gdn, [])


def test_a_library_that_hands_the_call_to_another_is_caught():
    with pytest.raises(WorkerFault, match=r"gdn backend fla did not run its own kernel .*launched tilelang_fused"):
        require_kernels(find_backend("gdn", "fla"), ["tilelang_fused_chunk_gdr_fwd_kernel"])
