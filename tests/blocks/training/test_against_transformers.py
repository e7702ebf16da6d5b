"""A training step gives transformers' gradients, and with that preset does the same work and keeps the same bytes."""

import copy
import csv
from collections import Counter
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_5 import modeling_qwen3_5

from layersim.blocks.base import BuildContext
from layersim.blocks.training.cacheless import CachelessOps
from layersim.blocks.training.model import TrainedModel
from layersim.measure.training.single_call import SingleCall
from layersim.planning.modes import Train
from layersim.spec.calls import Call
from layersim.spec.models.catalog import load_model
from layersim.spec.models.huggingface import import_config
from layersim.spec.request.parallelism import shard
from layersim.spec.request.training import BACKWARD, FORWARD, Training
from layersim.spec.request.values import Values
from tests.blocks.small import random_sequences, randomised
from tests.blocks.test_transformers import COMMON, MODELS, converted
from tests.blocks.training.steps import SavesAsFla, adapter, error, gradients, trainee
from tests.ops.compare import CPU

RUNS = Path(__file__).parents[2] / "data" / "reference" / "runs.csv"
PARTS = {
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


def their_model(name, **more):
    model_type, sizes = MODELS[name]
    config = AutoConfig.for_model(model_type, **(COMMON | sizes | more))
    theirs = randomised(AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")).train()
    return theirs, shard(import_config(config.to_dict() | {"dtype": None}, "small"))


def named_as(model, merged):
    """`merged`, with the projections cut up as the model's are."""
    own, found = dict(model.named_parameters(remove_duplicate=False)), {}
    for name, tensor in merged.items():
        block, _, last = name.rpartition(".")
        parts = [name] if name in own else [f"{block}.{part}" for part in PARTS[last]]
        found.update(zip(parts, tensor.split([len(own[part]) for part in parts]), strict=True))
    return found


@pytest.mark.parametrize("backend", ["torch", "transformers"])
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "llama"])
@torch.enable_grad()
def test_the_loss_and_every_gradient_equal_transformers(name, backend):
    theirs, rank = their_model(name)
    ours = trainee(rank, backend, separate_projections=backend == "transformers")
    ours.load_state_dict(named_as(ours, converted(theirs)))
    ids = torch.stack(random_sequences(70, 70))
    expected_loss = theirs(ids, labels=ids, use_cache=False).loss
    expected_loss.backward()
    holder = copy.deepcopy(theirs)
    for held, weight in zip(holder.parameters(), theirs.parameters(), strict=True):
        held.data = weight.grad
    expected = named_as(ours, {key: gradient.detach() for key, gradient in converted(holder).items()})
    loss, found = gradients(ours, list(ids))
    assert error(loss, expected_loss.detach()) < 1e-5
    assert {key: off for key in found if not (off := error(found[key], expected[key])) < 1e-3} == {}


class Work(TorchDispatchMode):
    """Counts ATen operations that touch memory, by the dtype and size of each tensor and whether it is dense."""

    def __init__(self):
        super().__init__()
        self.done = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            # With several rows, q and k reach the attention kernel in another order of their outer axes.
            strides = "attention" not in str(func)
            self.done[
                str(func), tuple(sorted((x.numel(), str(x.dtype), strides and x.is_contiguous()) for x in tensors))
            ] += 1
        return result


def watched(module, loss):
    weights, saved = {weight.untyped_storage() for weight in module.parameters()}, set()

    def pack(tensor):
        saved.add(tensor.untyped_storage())
        return tensor.detach()

    with torch.enable_grad(), Work() as work, torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss().backward()
    return work.done, sum(storage.nbytes() for storage in saved - weights)


imitated_version = pytest.mark.skipif(
    not metadata.version("transformers").startswith("5.17."), reason="the backend imitates transformers 5.17"
)


@imitated_version
@pytest.mark.parametrize(("rows", "key_heads"), [(1, 6), (3, 2)])
def test_the_preset_dispatches_transformers_operations_and_saves_its_bytes(monkeypatch, rows, key_heads):
    def scan(q, k, v, g, beta, **options):
        assert options["use_qk_l2norm_in_kernel"]
        return SavesAsFla.apply(q, k, v, g, beta), None

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", scan)
    theirs, rank = their_model("qwen3.5", linear_num_key_heads=key_heads)
    theirs, ids = theirs.bfloat16(), torch.stack(random_sequences(*[50] * rows))
    ours = trainee(rank, "transformers", torch.bfloat16, stand_in=True, separate_projections=True)
    [(_, batch)] = ours.prepare((50,) * rows)
    their_work, their_bytes = watched(theirs, lambda: theirs(ids, labels=ids, use_cache=False).loss)
    our_work, our_bytes = watched(ours, lambda: ours(ids.flatten(), batch))

    def beyond_tables(work):
        """Each makes its positions, targets and rotary table in its own way, from a few values for each token."""
        table = ids.numel() * rank.config.blocks["attention"].rotary_dim
        return Counter(
            {key: n for key, n in work.items() if key[0] != "aten.index.Tensor" and key[1][-1][0] > 3 * table // 2}
        )

    assert beyond_tables(their_work).total() > 300
    assert (beyond_tables(our_work - their_work), beyond_tables(their_work - our_work)) == ({}, {})
    assert our_bytes == pytest.approx(their_bytes, rel=0.002)


def counted_memory(rank, seqlens):
    """Trains with the `transformers` preset at full size, on tensors that take no memory."""
    layers, training, footprints = tuple(dict.fromkeys(rank.config.period())), Training(separate_projections=True), {}

    def runner(block, op, args):
        call = SingleCall(op, adapter(op, "transformers", stand_in=True), args)
        phases = (Call(block, op.name, op.shape(*args), phase) for phase in (FORWARD, BACKWARD))
        footprints.update(zip(phases, call.footprints(CPU), strict=True))
        return call.detached_result()

    with FakeTensorMode():
        model = TrainedModel(
            BuildContext(rank, CPU, torch.bfloat16, Values(), runner, ops=CachelessOps), layers, training
        )
        [(ids, batch)] = model.prepare(seqlens)
        with torch.enable_grad():
            model.requires_grad_()(ids, batch)
    mode = Train(training)
    return mode.memory(mode.plan(rank, layers, seqlens), None, 0, footprints)


@pytest.mark.parametrize("run", ["14", "15"])
def test_counted_memory_meets_the_reference_runs(run):
    row = SimpleNamespace(**next(row for row in csv.DictReader(RUNS.read_text().splitlines()) if row["run"] == run))
    rank, seqlens = shard(load_model(row.model)), (int(row.seqlens.removeprefix("1x")),)
    memory = counted_memory(rank, seqlens)
    assert memory.peak == pytest.approx(float(row.peak_gib), rel=0.03)
