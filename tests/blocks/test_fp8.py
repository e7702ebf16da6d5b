"""An FP8 model is the bf16 model with quantisers in the right places."""

import pytest
import torch

from layersim.blocks.base import BuildContext
from layersim.blocks.fp8 import Fp8Matrix
from layersim.blocks.model import Model
from layersim.ops import OPS
from layersim.ops.fp8.quantize import dequantized
from layersim.planning.modes import Prefill
from layersim.spec.models.catalog import load_model
from layersim.spec.models.config import ModelConfig
from layersim.spec.models.precision import Precision
from layersim.spec.request.parallelism import shard
from layersim.spec.request.values import Values
from tests.blocks.small import prefill, random_sequences
from tests.ops.compare import CPU, relative_error

DTYPES = ["fp8", "fp8-row", "fp8-tensor"]
CONFIG = ModelConfig.model_validate(
    {
        "name": "blocks of 128",
        "hidden": 256,
        "layers": 2,
        "vocab": 96,
        "blocks": {
            "gdn": {"type": "gdn", "key_heads": 2, "value_heads": 4, "key_dim": 64, "value_dim": 32},
            "attention": {"type": "attention", "heads": 4, "kv_heads": 2, "head_dim": 64, "output_gate": True},
            "mlp": {"type": "mlp", "width": 384},
            "moe": {"type": "moe", "experts": 2, "top_k": 2, "width": 128, "shared_width": 128},
        },
        "pattern": [["gdn", "mlp"], ["attention", "moe"]],
    }
)
NAMES = "gdn", "mlp", "attention", "moe"
APART = frozenset((block, op.name) for block in (*NAMES, "embedding") for op in OPS.values() if op.fused)


def build(precision):
    model = Model(BuildContext(shard(CONFIG), CPU, torch.bfloat16, Values(), precision=precision), NAMES).initialise()
    model.embedding.weight.mul_(0.02)  # or the blocks would hardly show in the residual stream
    return model


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_follows_the_bf16_model_of_the_same_weights_fused_or_not(dtype):
    fused, apart, plain = build(Precision(dtype)), build(Precision(dtype, APART)), build(Precision())
    matrices = {name: dequantized(m.values, m.scales) for name, m in fused.named_modules() if isinstance(m, Fp8Matrix)}
    plain.load_state_dict({name: matrices.get(name, fused.state_dict().get(name)) for name in plain.state_dict()})
    sequences = random_sequences(5, 70)
    logits = prefill(fused, sequences)
    assert torch.equal(logits, prefill(apart, sequences))
    assert 0.005 < relative_error(logits, prefill(plain, sequences)) < 0.15


def test_what_checkpoints_keep_in_bf16_stays_so():
    quantised = {
        name.split(".", 2)[2] for name, m in build(Precision("fp8")).named_modules() if isinstance(m, Fp8Matrix)
    }
    assert quantised == {
        *("in_proj_qkvz", "out_proj", "qkv_proj", "o_proj", "gate_up_proj", "down_proj"),
        *("shared.gate_up_proj", "shared.down_proj"),
    }


def test_fp8_has_the_same_parameters_in_fewer_bytes():
    config = load_model("qwen35-27b")
    plain, small = (
        Prefill().plan(shard(config), config.period(), (8,), None, Precision(d)).total for d in ("bf16", "fp8")
    )
    assert small.parameters == plain.parameters == 26_895_998_464
    gdn, attention, mlp = 5120 * (16384 + 6144), 5120 * (14336 + 6144), 3 * 5120 * 17408
    quantised = 48 * gdn + 16 * attention + 64 * mlp
    assert plain.weight_bytes - small.weight_bytes == quantised - 4 * quantised // 128**2


def test_a_periods_last_norm_does_what_those_inside_the_model_do():
    def norms(layers):
        plan = Prefill().plan(shard(config), layers, (8,), None, Precision("fp8-row"))
        return {(call.block, call.shape) for call in plan.calls if call.op == "norm_fp8"}

    config = load_model("mamba2-2.7b")
    assert norms(config.period()) == norms(config.layer_list())


def test_a_period_quantises_as_often_as_the_whole_model():
    def counts(layers):
        plan = Prefill().plan(shard(config), layers, (8,), None, Precision("fp8-row"))
        return {op: sum(plan.scales[c.block] for c in plan.calls if c.op == op) for op in ("norm", "norm_fp8")}

    config = load_model("qwen35-9b")
    assert counts(config.layer_list()) == {"norm": 1, "norm_fp8": 64}
    assert counts(config.period()) == {"norm": 0, "norm_fp8": 65}
