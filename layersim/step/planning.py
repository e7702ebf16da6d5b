"""A step's calls, with the quantisers fused wherever the chosen backends can."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from layersim.backends.selection import unfused_sites
from layersim.planning.plan import Plan, make_plan
from layersim.spec.cards import Card
from layersim.spec.engines import ENGINES, Engine
from layersim.spec.models.precision import Precision
from layersim.spec.models.robot import VlaConfig
from layersim.spec.request.options import Request
from layersim.spec.request.presets import Preset
from layersim.step.warming import gpu_bytes


def default_preset(request: Request, card: Card) -> str:
    if card.is_cpu:
        return "torch"
    return "train" if request.training else "vla" if isinstance(request.config, VlaConfig) else "vllm"


def fused_plan(request: Request) -> Plan:
    return make_plan(
        request.rank, request.layers, request.seqlens, request.chunk, Precision(request.dtype), request.training
    )


def plan_for(request: Request, card: Card, preset: Preset, overrides: Mapping[str, str]) -> Plan:
    if request.training:
        training = replace(request.training, separate_projections=preset.separate_projections)
        return fused_plan(replace(request, training=training))
    plan = fused_plan(request)
    if apart := unfused_sites(plan.calls, card, preset, overrides):
        return make_plan(plan.rank, plan.layers, plan.seqlens, plan.chunk, Precision(request.dtype, apart))
    return plan


def engine_for(request: Request, card: Card, preset: Preset) -> Engine:
    """A robot model is served as one CUDA graph, and a CPU launches nothing, so both have no host time by default."""
    robot = isinstance(request.config, VlaConfig)
    engine = ENGINES["pytorch" if robot or request.training else preset.engine or "vllm"]
    default_us = 0 if robot or card.is_cpu else engine.host_us if request.dtype == "bf16" else engine.fp8_host_us
    return replace(engine, host_us=default_us if request.host_us is None else request.host_us)


def deepest_plan(plan: Plan, card: Card) -> Plan:
    """A training step with as many periods as fit the card.

    Beside one period alone, the whole model's loss would draw more power than it does in the real step.
    """
    every, period = plan.rank.config.layer_list(), len(plan.layers)
    counts = [n for n in (*range(2 * period, len(every), period), len(every)) if set(every[:n]) == set(every)]

    @cache
    def with_layers(count: int) -> Plan:
        return make_plan(plan.rank, every[:count], plan.seqlens, training=plan.training)

    fitting = bisect_left(counts, True, key=lambda count: gpu_bytes(with_layers(count)) > card.memory_bytes)
    return with_layers(counts[fitting - 1]) if fitting else plan
