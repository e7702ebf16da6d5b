import gc
import weakref

import torch

from layersim.measure.training.single_call import SingleCall
from layersim.ops import OPS
from layersim.ops.base import Sampler
from layersim.spec.calls import Shape


def test_a_scan_whose_final_state_gets_no_gradient_frees_its_tensors():
    op, cpu = OPS["gdn"], torch.device("cpu")
    args = op.sample(Shape.of(8, key_heads=1, value_heads=1, key_dim=8, value_dim=8), Sampler(cpu, torch.float32))
    args[0].requires_grad_(), args[2].requires_grad_()
    with torch.enable_grad():
        call = SingleCall(op, op.reference, args)
        call.footprints(cpu)
    held = weakref.ref(call)
    del call
    gc.collect()
    assert held() is None
