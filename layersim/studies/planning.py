"""A step's calls, with the quantisers fused wherever the chosen backends can."""

from collections.abc import Mapping
from dataclasses import replace

from layersim.backends.selection import unfused_sites
from layersim.blocks.plan import Plan, make_plan
from layersim.spec.cards import Card
from layersim.spec.precision import Precision
from layersim.spec.presets import Preset
from layersim.spec.request import Request
from layersim.spec.vla import VlaConfig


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
