"""Batches against their samples run one by one, and fine-tuning steps against plain autograd."""

from collections import Counter

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from layersim.blocks.base import run_reference
from layersim.blocks.robot.policy import Policy
from layersim.blocks.training.model import directly
from layersim.measure.training.checkpointing import checkpointed
from layersim.measure.training.meter import metering
from layersim.measure.training.single_call import SingleCall
from layersim.ops import OPS
from layersim.planning.modes import mode_of, plan_of
from layersim.planning.training.calls import backward_positions
from layersim.spec.cards import GIB
from layersim.spec.models.precision import Precision
from layersim.spec.request.options import make_request
from layersim.spec.request.values import Values
from tests.blocks.small import randomised
from tests.blocks.training.steps import adapter
from tests.ops.compare import CPU, relative_error
from tests.spec.models.robots import ATTENTION, DIT, EXPERT, GELU, small_robot

GATED = EXPERT | {"time": [8, 8], "norm": {"weight": "none", "adaptive": "gated"}}
MASKED = DIT | {"blocks": DIT["blocks"] | {"cross": ATTENTION | {"keys": "cross", "mask": "text"}}}
REFINER = {"hidden": 48, "layers": 1, "blocks": {"self": ATTENTION, "mlp": GELU}, "pattern": [["self", "mlp"]]}
ROBOTS = {"dit": small_robot(MASKED, 48, refiner=REFINER), "expert": small_robot(GATED, 48)}
FROZEN = {
    "none": (),
    "vision+language": ("patch_embedding", "vision", "projector", "observation", "language"),
    "language": ("observation", "language"),
    "vision+language:1": (
        *("patch_embedding", "vision", "projector", "observation"),
        *(f"language.{part}.{at}" for part in ("norms", "blocks") for at in (0, 1)),
    ),
    "action": ("encoder", "time", "action", "output", "decoder"),
}
"""The modules that each value of `--freeze` stands for."""


def built(request, dtype=torch.float32):
    mode = mode_of(request)
    context = mode.context(request.rank, CPU, Values(), Precision(request.dtype))
    context.dtype = dtype
    with torch.no_grad():
        model = mode.build(context, request.layers).initialise()
        model = randomised(model) if dtype == torch.float32 else model
    return model, model.prepare(request.seqlens)[0]


@torch.no_grad()
@pytest.mark.parametrize("name", ROBOTS)
@pytest.mark.parametrize(("dtype", "limit"), [("bf16", 1e-5), ("fp8-tensor", 0.02), ("fp8-row", 0.02)])
def test_a_batch_equals_its_samples_run_one_by_one(name, dtype, limit):
    config, wide = ROBOTS[name], torch.float32 if dtype == "bf16" else torch.bfloat16
    (whole, (ids, batch)), (one, (own_ids, own_batch)) = (
        built(make_request(config, batch=samples, dtype=dtype), wide) for samples in (3, 1)
    )
    one.load_state_dict(whole.state_dict())
    for sample, expected in enumerate(whole(ids, batch).chunk(3)):
        for part in ("patches", "noise", "time"):
            getattr(one.observation, part).copy_(getattr(whole.observation, part).chunk(3)[sample])
        own_ids[-config.text_tokens :] = ids[-3 * config.text_tokens :].chunk(3)[sample]
        assert relative_error(one(own_ids, own_batch), expected) < limit


@torch.enable_grad()
@pytest.mark.parametrize("name", ROBOTS)
@pytest.mark.parametrize(("freeze", "checkpoint"), [("none", False), *((freeze, True) for freeze in FROZEN)])
def test_a_step_makes_the_planned_calls_and_autograds_gradients(name, freeze, checkpoint):
    request = make_request(ROBOTS[name], mode="train", batch=2, freeze=freeze, checkpoint=checkpoint)
    (model, step), plan = built(request), plan_of(request)
    calls, reached = [], set()

    def runner(block, op, args):
        result, at = adapter(op)(*args), len(calls)
        calls.append((block, op.name))
        for out in result[:2] if op.name == "rotary" else result[:1] if isinstance(result, tuple) else [result]:
            if out.requires_grad:
                out.register_hook(lambda gradient: reached.add(at))
        return result

    model.context.runner = runner
    model(*step, checkpointed if checkpoint else directly).backward()
    assert calls == [(call.block, call.op) for call in plan.calls if call.phase in ("forward", "recompute")]
    assert reached == set(backward_positions(plan.calls))

    model.context.runner = run_reference
    plain = Policy(model.context, request.config)
    plain.load_state_dict(model.state_dict())
    plain.prepare(request.seqlens)
    ((plain.requires_grad_()(*step) - model.loss.target) ** 2).mean().backward()
    prefixes, ours = tuple(f"{module}." for module in FROZEN[freeze]), dict(model.named_parameters())
    expected = {
        key: w.grad for key, w in plain.named_parameters() if w.grad is not None and not key.startswith(prefixes)
    }
    assert {key for key, weight in ours.items() if weight.grad is not None} == set(expected)
    for key, gradient in expected.items():
        torch.testing.assert_close(ours[key].grad, gradient, rtol=1e-3, atol=1e-5)
    updated = sum(call.shape.tokens for call in plan.calls if call.phase == "optimizer")
    assert updated == sum(gradient.numel() for gradient in expected.values())


@torch.enable_grad()
@pytest.mark.parametrize("name", ROBOTS)
@pytest.mark.parametrize("freeze", ["none", "language", "vision+language"])
def test_the_projections_flops_are_those_that_pytorch_counts(name, freeze):
    request = make_request(ROBOTS[name], mode="train", batch=2, freeze=freeze)
    model, step = built(request)
    with FlopCounterMode(display=False) as counter:
        model(*step).backward()
    counted = Counter({str(op): flops for op, flops in counter.get_flop_counts()["Global"].items()})
    shapes = [call.shape for call in plan_of(request).block_calls if call.op == "linear"]
    planned = sum(OPS["linear"].flops(shape) * (1 + OPS["linear"].backward_products(shape)) for shape in shapes)
    assert planned == counted["aten.mm"] + counted["aten.addmm"]


@torch.enable_grad()
@pytest.mark.parametrize(
    ("name", "freeze", "checkpoint"),
    [("dit", "vision+language", False), ("expert", "none", False), ("expert", "vision", True)],
)
def test_the_peak_memory_is_that_of_a_real_step(name, freeze, checkpoint):
    config = ROBOTS[name]
    deeper = {stage: own.model_copy(update={"layers": 4}) for stage, own in config.stages.items()}
    config = config.model_copy(update={"stages": config.stages.model_copy(update=deeper)})
    request = make_request(config, mode="train", batch=32, freeze=freeze, checkpoint=checkpoint)
    (model, step), plan, footprints = built(request, torch.bfloat16), plan_of(request), {}
    forward, backward = iter(enumerate(plan.calls)), backward_positions(plan.calls)

    def single(block, op, args):
        (at, planned), call = next(forward), SingleCall(op, adapter(op), args)
        footprints[planned], *later = call.footprints(CPU, at in backward)
        footprints.update((plan.calls[backward[at]], each) for each in later)
        return call.detached_result()

    model.context.runner = single
    model(*step)
    memory = plan.mode.memory(plan, None, 0, footprints)
    model.context.runner = lambda block, op, args: adapter(op)(*args)
    with metering(CPU) as meter:
        model(*step, checkpointed if checkpoint else directly).backward()
        assert (memory.activations + memory.gradients) * GIB == pytest.approx(meter.read()[1], rel=0.05)
