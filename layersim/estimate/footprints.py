"""The memory of a training step's call at any shape, from the samples of its backend."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace

from layersim.estimate.records import Sample
from layersim.ops import OPS
from layersim.spec.calls import Footprint, Shape


def footprint_at(shape: Shape, nearest: Sample, samples: Iterable[Sample]) -> Footprint:
    """Along a line through two token counts at the nearest sample's widths, since weights' gradients do not grow."""
    op, dims = OPS[nearest.series.op], nearest.shape.dims
    peers = {sample.shape.tokens: sample for sample in (*samples, nearest) if sample.shape.dims == dims}
    counts = sorted(peers)
    if len(counts) == 1:
        weighted = [(nearest, op.footprint(shape) / op.footprint(nearest.shape))]
    else:
        above = min(max(bisect_left(counts, shape.tokens), 1), len(counts) - 1)
        low, high = counts[above - 1 : above + 1]
        along, widths = (
            (shape.tokens - low) / (high - low),
            op.footprint(shape) / op.footprint(replace(shape, dims=dims)),
        )
        weighted = [(peers[low], (1 - along) * widths), (peers[high], along * widths)]
    scratch = sum(sample.scratch_bytes * weight for sample, weight in weighted)
    saved = sum(sample.saved_bytes * weight for sample, weight in weighted)
    return Footprint(max(0, round(scratch)), max(0, round(saved)), nearest.keeps)
