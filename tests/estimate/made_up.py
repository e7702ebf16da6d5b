"""Store contents for a card whose kernels follow known laws."""

from layersim.estimate.records import MeasuredStep, Sample, Series
from layersim.spec.calls import Shape
from layersim.spec.cards import Card
from layersim.spec.results.step import KernelRow

CARD = Card("toy", "Toy GPU", 9, 80 * 2**30, 1e15, 4e12)


def linear(tokens, inputs=4096, outputs=4096):
    return Shape.of(tokens, inputs=inputs, outputs=outputs)


def sample(shape, ms, op="linear", backend="torch", version="1.0", clock_mhz=2000, rested_ms=None, values=""):
    series = Series(op, backend, "lib", version, "c0de", "bf16", values)
    kernels = (KernelRow("main", 1, 0.75 * ms), KernelRow("tail", 2, 0.25 * ms))
    return Sample(series, shape, ms, kernels, 3 << 20, clock_mhz, 1, rested_ms)


def point(*samples, day=1, wall_ms=1000.0, rested_clock_mhz=None):
    subject = f"{samples[0].shape} {samples[0].series.version}"
    return MeasuredStep(subject, f"2026-01-{day:02}", wall_ms, samples[0].clock_mhz, 500.0, rested_clock_mhz, samples)
