"""The options of a training step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from layersim.spec.errors import LayersimError, listing

FORWARD, RECOMPUTE, BACKWARD, OPTIMIZER = PHASES = ("forward", "recompute", "backward", "optimizer")
PIPELINE = "pipeline"
"""The block and the phase of the rows in which a stage waits for other stages."""
STATE_BYTES = {"bf16": 4, "fp32": 12}
"""The optimizer's bytes for each parameter: two moments in bf16, or two moments and a master weight in fp32."""
CHECKPOINT_POLICIES = ("none", "full", "selective")
TRAINED_DTYPES = ("bf16", "fp8-tensor", "fp8-row")
MAX_PIPELINE_PASSES = 2**20
_OWN_OPTIONS = ("checkpoint", "checkpoint_policy", "accumulate", "optimizer_state")


@dataclass(frozen=True)
class Training:
    checkpoint: bool = False
    """Whether each layer keeps only its inputs, and runs again in the backward pass."""
    accumulate: int = 1
    """Micro-batches for each optimizer step."""
    optimizer_state: str = "bf16"
    separate_projections: bool = False
    """Whether q, k, v and the like each have a GEMM of their own. The preset decides."""
    checkpoint_policy: str | None = None
    """With `checkpoint`, it is `full` or `selective`."""

    @property
    def selective(self) -> bool:
        """Whether a checkpointed layer also keeps the results of its costliest calls."""
        return self.checkpoint_policy == "selective"

    def describe(self) -> list[str]:
        parts = [f"{self.accumulate:,} micro-batches"] if self.accumulate > 1 else []
        parts += [f"{'selectively ' * self.selective}checkpointed"] if self.checkpoint else []
        return [*parts, f"{self.optimizer_state} AdamW state"]


def parse_training(given: Mapping[str, Any], dtype: str, seqlens: tuple[int, ...]) -> Training | None:
    """Checks the options against the mode. Returns None for a prefill, which takes no training options."""
    if given["mode"] != "train":
        if given.get("pp", 1) > 1:
            raise LayersimError(
                f"--pp is modelled only for training, and not for --mode {given['mode']}; use --tp or --dp"
            )
        if stray := [name for name in (*_OWN_OPTIONS, "fsdp") if given.get(name)]:
            raise LayersimError(f"--{stray[0].replace('_', '-')} is for training steps; add --mode train")
        return None
    if "chunk" in given:
        raise LayersimError("--chunk is for prefill; to train on fewer tokens at a time, use --accumulate")
    _check_dtype(dtype, "dtype" in given)
    if max(seqlens) == 1:
        raise LayersimError("--seqlens 1 leaves no next token to predict; train on sequences of 2 tokens or more")
    if (stages := given.get("pp", 1)) > 1 and stages * given.get("accumulate", 1) > MAX_PIPELINE_PASSES:
        raise LayersimError(f"--pp times --accumulate must be at most {MAX_PIPELINE_PASSES:,}; use fewer micro-batches")
    policy = given.get("checkpoint_policy", "full" if given.get("checkpoint") else "none")
    if policy == "none" and given.get("checkpoint"):
        raise LayersimError("--checkpoint contradicts --checkpoint-policy none; leave out --checkpoint")
    options = Training(**{name: given[name] for name in _OWN_OPTIONS if name in given})
    return replace(options, checkpoint=policy != "none", checkpoint_policy=None if policy == "none" else policy)


def _check_dtype(dtype: str, asked: bool) -> None:
    way_out = f"use --dtype {listing(TRAINED_DTYPES)}"
    if dtype not in TRAINED_DTYPES:
        kind = "FP8 training with block scales" if dtype == "fp8" else f"{dtype} training"
        raise LayersimError(f"{kind} is not modelled, and the dtype is {dtype}; {way_out}")
    if dtype != "bf16" and not asked:
        raise LayersimError(f"the checkpoint is stored in {dtype}, which does not say how it is trained; {way_out}")
