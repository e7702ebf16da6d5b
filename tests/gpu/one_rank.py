"""What NCCL can show with a single rank. Started by `test_ranks.py`."""

import os
import pickle
import sys
from pathlib import Path

import torch
from torch.profiler import record_function

import layersim
from layersim.measure.profiling import record
from layersim.measure.ranks import group
from layersim.measure.ranks.links import measure_links
from layersim.measure.workers.worker import SHARED, quiet
from layersim.spec.request.torchrun import launch_of
from layersim.step.ranks.joining import joined
from layersim.step.target import local_gpu
from layersim.trace.attribute import attribute
from layersim.trace.labels import op_label, step_label


def collectives(card, rendezvous):
    """A step at TP 1 makes none. Returns whether each gave its input back, and the gather's GPU events."""
    x = torch.randn(64, 128, device="cuda", dtype=torch.bfloat16)

    def step():
        with record_function(step_label("prefill")), record_function(op_label("head", "all_gather")):
            group.all_gather_columns(x)

    with group.process_group(rendezvous, card):
        same = [
            torch.equal(how(x.clone()), x)
            for how in (group.all_reduce_sum, group.all_reduce_max, group.all_gather_columns)
        ]
        (found,) = attribute(record(x.device, step, step), "cuda")
    return same, [event.name for event in found.spans[0].events]


def main(folder):
    launch, found = launch_of(os.environ), {}
    with joined(launch, lambda reason: print(reason, file=sys.stderr)) as team:
        options = {"preset": "torch", "seqlens": 128, "timeout": 120}
        found["prefill"] = layersim.simulate("tiny", trace=folder / "traces", **options)
        found["train"] = layersim.simulate("tiny", mode="train", **options)
        for job in (collectives, measure_links):
            rendezvous = group.Rendezvous(launch, team.new_name(), 120)
            found[job.__name__] = SHARED.call(job, local_gpu(quiet), rendezvous, timeout_s=120)
    (folder / "found.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    # By its own name, so that the worker can import `collectives`.
    from tests.gpu import one_rank

    one_rank.main(Path(sys.argv[1]))
