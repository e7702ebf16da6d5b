"""Whether a backend still launches the kernels whose times are stored for it."""

import re
from collections.abc import Iterable

import torch
from torch.profiler import record_function

from layersim.backends import Backend, find_backend
from layersim.estimate.records import Sample
from layersim.measure.device import torch_device
from layersim.measure.op.gradients import as_leaves, differentiable
from layersim.measure.op.inputs import timed_inputs
from layersim.measure.profiling import record, until_complete
from layersim.ops import OPS
from layersim.spec.cards import Card
from layersim.spec.models.precision import BLOCK
from layersim.spec.request.training import FORWARD
from layersim.spec.request.values import Values
from layersim.step.store_points import series_of
from layersim.trace.attribute import attribute
from layersim.trace.labels import op_label, step_label

ELEMENTWISE = "ATen elementwise"
# Each replacement is made in turn.
PLAIN_NAMES = (
    # cuBLAS chooses among its kernels, and whether to clear a workspace, by alignment and by the room it has.
    (r"^Memset.*", ""),
    (r"^(nvjet|sm\d+_xmma|void (gemv|cublasLt::|cutlass::Kernel2<cutlass_)).*|.* internal::gemvx.*", "cuBLAS"),
    # ATen chooses among these by the strides, which differ between a model's tensors and an op's samples.
    (r"^(Memcpy DtoD|void at::native::(vectorized_|unrolled_)?elementwise_kernel<).*", ELEMENTWISE),
    (r"CatArrayBatchedCopy\w*", "CatArrayBatchedCopy"),
    (r"^triton_(poi|per|red)_(fused.*?)(_\d+)?$", r"triton_\2"),
    (r"^void cutlass::device_kernel<(\w+::enable_sm\w+<)?", ""),
    (r"^(std::enable_if<.*?>::type|void) |\(anonymous namespace\)::", ""),
    (r"(<| ?\(|_object_at_|_knob_|(?<=GemmUniversal)IN).*", ""),
)


def plain_names(names: Iterable[str]) -> set[str]:
    """The kernels' names without their template arguments, tile sizes and Inductor's numbering."""

    def plain(name: str) -> str:
        for pattern, replacement in PLAIN_NAMES:
            name = re.sub(pattern, replacement, name)
        return name

    return set(map(plain, names)) - {""}


def smallest_samples(backend: Backend, samples: Iterable[Sample]) -> list[Sample]:
    """Those of the installed version and revision at one small shape: of a prefill, or else of a forward pass."""
    own = [sample for sample in samples if (sample.series.op, sample.series.backend) == (backend.op, backend.name)]
    # With one block of inputs, the strides of FP8 scales are ambiguous, and DeepGEMM may transpose them.
    own = [sample for sample in own if sample.shape.get("inputs", 0) != BLOCK]
    dtypes = {sample.series.dtype for sample in own}
    for phase in ("", FORWARD):
        current = {series_of(backend.op, backend.name, Values(), dtype=dtype, phase=phase) for dtype in dtypes}
        if found := [sample for sample in own if sample.series in current]:
            shape = min((sample.shape for sample in found), key=OPS[backend.op].bytes)
            return [sample for sample in found if sample.shape == shape]
    return []


def launched_names(sample: Sample, card: Card) -> list[str]:
    """Makes the sample's call again. Runs in a worker."""
    op, training, device = OPS[sample.series.op], bool(sample.series.phase), torch_device(card)
    run = find_backend(op.name, sample.series.backend).runner(training)
    args = timed_inputs(op.name, sample.shape, Values(), device)
    args = as_leaves(args, differentiable(op, args)) if training else args

    def call() -> None:
        with record_function(step_label("check")), record_function(op_label("check", op.name)):
            run(*args)

    with torch.set_grad_enabled(training):
        run(*args)  # compiles and tunes
        (step,) = until_complete(lambda: attribute(record(device, lambda: run(*args), call), device.type))
    return [event.name for span in step.spans for event in span.events]


def difference(stored: list[Sample], launched: Iterable[str]) -> str | None:
    """None if the launches agree with any of these samples of one call."""
    series = stored[0].series
    # Whether a library copies its inputs in a training step depends on how the model lays them out.
    ignored = {ELEMENTWISE} if series.phase else set()
    now = plain_names(launched) - ignored
    before = [plain_names(kernel.name for kernel in sample.kernels) - ignored for sample in stored]
    if now in before:
        return None
    nearest = min(before, key=lambda names: len(names ^ now))
    return (
        f"{series.op} backend {series.backend} does not launch the stored kernels at {stored[0].shape} "
        f"(new: {sorted(now - nearest)}; gone: {sorted(nearest - now)}). "
        "Its stored times no longer hold: raise its `revision` and calibrate again."
    )
