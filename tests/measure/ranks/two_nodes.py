"""One rank's part of a job that does many things, because starting ranks takes longer than any of them."""

import copy
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import torch

import layersim
from layersim.backends import find_backend
from layersim.blocks.training.model import directly
from layersim.measure.op.checking import check
from layersim.measure.ranks import group
from layersim.measure.ranks.runner import RankRunner, TrainingRankRunner
from layersim.measure.step.runners import PlainRunner
from layersim.measure.training.checkpointing import checkpointed
from layersim.measure.training.runners import TrainingPlainRunner
from layersim.planning.modes import Prefill, Train
from layersim.spec.calls import Shape
from layersim.spec.cards import CPU
from layersim.spec.models.config import ModelConfig
from layersim.spec.request.parallelism import Parallelism, shard
from layersim.spec.request.torchrun import launch_of
from layersim.step.ranks.joining import joined
from layersim.studies import calibrate
from tests.blocks.small import HYBRID, build, prefill, random_sequences, randomised
from tests.blocks.test_ranks import block_slices, ranks_of
from tests.blocks.training.steps import error, gradients, trainee

SEQUENCES = random_sequences(1, 70, 9)
MAMBA = ModelConfig.model_validate(
    {
        "name": "one-group",
        "hidden": 40,
        "layers": 1,
        "vocab": 96,
        "blocks": {"ssd": {"type": "ssd", "heads": 4, "head_dim": 8, "state_dim": 6, "groups": 1}},
        "pattern": [["ssd"]],
    }
)


def plan_of(model):
    rank = model.context.rank
    mode = Train(model.options) if hasattr(model, "options") else Prefill()
    return mode.plan(rank, rank.config.layer_list(), tuple(map(len, SEQUENCES)))


def join(model, local_runner, rank_runner):
    choice = {(call.block, call.op): "torch" for call in plan_of(model).block_calls}
    model.context.runner = rank_runner(local_runner(choice), model)
    model.context.runner.labels = True
    return model


def logit_error(index, ep):
    whole = randomised(build(shard(HYBRID)))
    part = join(ranks_of(whole, 2, ep)[index], PlainRunner, RankRunner)
    return error(prefill(part, SEQUENCES, chunk=48), prefill(whole, SEQUENCES))


def ssd_slices(block, rank):
    def mine(weight, *sections, dim=0):
        """B and C, of 6 rows each, are whole on every rank."""
        parts = weight.split(sections or weight.shape[dim], dim)
        return torch.cat([part if part.shape[dim] == 6 else part.chunk(2, dim)[rank.index] for part in parts], dim)

    return {
        "in_proj": mine(block.in_proj, 32, 32, 6, 6, 4),
        "out_proj": mine(block.out_proj, dim=1),
        **{name: mine(getattr(block, name), 32, 6, 6) for name in ("conv_weight", "conv_bias")},
        **{name: mine(getattr(block, name)) for name in ("a_log", "dt_bias", "skip", "norm_weight")},
    }


def sliced(whole, values, rank, slices):
    """The parts of `values`, named as the weights of `whole` are, that `rank` holds only a slice of."""
    holder = copy.deepcopy(whole)
    holder.load_state_dict(values)
    parts = {key: values[key].chunk(2)[rank.index] for key in ("embedding.weight", "head.weight")}
    for place, block in enumerate(holder.blocks):
        parts |= {f"blocks.{place}.{key}": part.detach() for key, part in slices(block, rank).items()}
    return parts


def trained(config, index, slices, ep=False, checkpoint=False):
    """The errors of the loss and of each gradient, and the collectives that were made and that were planned."""
    whole, rank = randomised(trainee(shard(config))), shard(config, Parallelism(2, ep), index)
    part = join(trainee(rank, checkpoint=checkpoint), TrainingPlainRunner, TrainingRankRunner)
    part.load_state_dict(whole.state_dict() | sliced(whole, whole.state_dict(), rank, slices))
    TrainingRankRunner.install_hooks(part)
    loss, found = gradients(part, SEQUENCES, checkpointed if checkpoint else directly)
    whole_loss, expected = gradients(whole, SEQUENCES)
    own = sliced(whole, expected, rank, slices)
    for name in found:
        if name.startswith("blocks.") and name not in own:
            found[name] = group.all_reduce_sum(found[name])
    errors = {name: error(found[name], (expected | own)[name]) for name in found}
    return {"loss": error(loss, whole_loss), **errors}, part.context.runner.collectives, plan_of(part).collectives


def with_fused_loss(index):
    part = trainee(shard(HYBRID, Parallelism(2), index=index))
    local = TrainingPlainRunner({(call.block, call.op): "torch" for call in plan_of(part).block_calls})
    local.backends["head", "loss"] = replace(find_backend("loss", "torch"), name="fused")
    part.context.runner = TrainingRankRunner(local, part)
    part.context.runner.labels = True
    TrainingRankRunner.install_hooks(part)
    return float(gradients(part, SEQUENCES)[0]), part.context.runner.collectives, plan_of(part).collectives


def without_the_sum():
    """The verdict on an `all_reduce+norm` kernel that does not communicate."""
    sizes = {
        "all_reduce.width": 8,
        "all_reduce.ranks": 2,
        "norm.hidden": 8,
        "norm.residual": 1,
        "norm.zero_centered": 0,
    }
    return check("all_reduce+norm", "tests.fused_kernels:norm_alone", [Shape.of(5, **sizes)], CPU)


def main(folder):
    launch, found = launch_of(os.environ), {}
    own, index = folder / f"node{launch.node}", launch.rank
    os.environ["LAYERSIM_STORE"] = str(own / "store")
    with joined(launch, lambda reason: print(reason, file=sys.stderr)) as team:
        with group.process_group(group.Rendezvous(launch, team.new_name(), 120), CPU):
            found["logits"] = [logit_error(index, ep) for ep in (False, True)]
            found["tp"] = trained(HYBRID, index, block_slices)
            found["ep, checkpointed"] = trained(HYBRID, index, block_slices, ep=True, checkpoint=True)
            found["ssd"] = trained(MAMBA, index, ssd_slices)
            found["fused"] = with_fused_loss(index)
            found["unsummed"] = without_the_sum()
        found["train"] = layersim.simulate("tiny", tp=2, device="cpu", seqlens=16, mode="train")
        fused = {"all_reduce+norm": "tests.fused_kernels:all_reduce_norm"}
        found["all_reduce+norm"] = layersim.simulate("tiny", tp=2, device="cpu", seqlens=16, backends=fused)
        card = replace(CPU, generation=1, peak_flops=1e11, peak_bytes=1e10)
        calibrate.local_gpu = lambda progress: card
        found["calibration"] = layersim.calibrate(grid=folder / "grid.yaml")
        found["said"] = []
        found["sweep"] = layersim.sweep(
            folder / "sweep.yaml", device="cpu", out=own / "sweep", plot="none", progress=found["said"].append
        )
        (own / "found.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
