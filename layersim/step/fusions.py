"""Gives a step the fused ops that `--backend A+B=NAME` or its preset asks for."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from layersim.backends import backends_for, find_backend, written_for
from layersim.ops import OPS, Op, find_op
from layersim.ops.fusion import JOIN, Chain
from layersim.planning.fusion import fused_plans
from layersim.planning.fusion_sites import CannotFuse
from layersim.planning.plan import Plan
from layersim.spec.calls import Call
from layersim.spec.errors import listing
from layersim.spec.request.options import Request
from layersim.spec.request.presets import Preset

NEEDS_RANKS = "a kernel that communicates needs real ranks; `run` under torchrun checks it and times it"


def named_fusions(plans: Sequence[Plan], overrides: Mapping[str, str]) -> list[Plan]:
    """Raises unless each fused op among the `overrides` has a place in one of the plans."""
    for key, name in overrides.items():
        if JOIN in key:
            plans = fused_plans(plans, key, name not in backends_for(key), written_for(key, name))
    return list(plans)


def with_fusions(plan: Plan, request: Request, preset: Preset, overrides: Mapping[str, str]) -> Plan:
    """A preset's fused op is left out if the step has no place for it, or if its kernel declines the step's shapes.

    It is also left out if the user chose a backend for one of its parts.
    """
    for key in overrides:
        _require_possible(OPS[key], request)
    [plan] = named_fusions([plan], overrides)
    for key, names in preset.backends.items():
        op = find_op(key) if JOIN in key else None
        if isinstance(op, Chain) and not any(part.answers_to(named) for part in op.parts for named in overrides):
            with suppress(CannotFuse):
                _require_possible(op, request)
                plan = _fused_if_accepted(plan, op.name, names[0])
    return plan


def _fused_if_accepted(plan: Plan, op: str, name: str) -> Plan:
    """Fuses `op` unless the kernel refuses its shapes. Other variants stay unfused, since a preset can list each."""
    written = written_for(op, name)
    [fused] = fused_plans([plan], op, name not in backends_for(op), [op] if op in written else written)
    new = (call for call in fused.calls if JOIN in call.op and call.op not in plan.precision.fusions)
    return plan if written and any(find_backend(c.op, name).why_not_shapes([c.shape]) for c in new) else fused


def unfused_calls(plan: Plan) -> tuple[Call, ...]:
    """The step's calls if each built-in fused op ran as its parts. It is empty for a step without such an op."""
    apart = frozenset((call.block, call.op) for call in plan.calls if OPS[call.op].fused)
    return plan.changed(precision=replace(plan.precision, apart=apart)).calls if apart else ()


def _require_possible(op: Op, request: Request) -> None:
    if op.communicates and not request.real_ranks:
        raise CannotFuse(op.name, NEEDS_RANKS)
    if op.communicates and request.training:
        raise CannotFuse(op.name, "a kernel that communicates is timed only in a prefill")
    if op.communicates and request.fastest:
        raise CannotFuse(op.name, "--preset fastest ranks backends on one GPU; run `tune` first, and give its preset")
    if "route" in op.families[1:] and (routing := request.values.routing) != "random":
        reason = f"--routing {routing} replaces the router's logits, which this kernel keeps to itself"
        raise CannotFuse(op.name, f"{reason}; use --routing random")


def notes(plan: Plan) -> Iterator[str]:
    """Says where each fused op ran, and with which arguments."""
    for name in plan.precision.fusions:
        chain, calls = OPS[name], [call for call in plan.calls if call.op == name]
        assert isinstance(chain, Chain)
        blocks = listing(dict.fromkeys(call.block for call in calls), "and")
        yield f"{chain.call_form} is one call in a {plan.mode.name} step, in {blocks}"
        if chain.communicates:
            yield f"all of the time of {name} counts as communication"
        if "moe_add" in name.split(JOIN) and any(call.lane == "side" for call in plan.calls):
            yield f"{name} waits for the shared expert, so its parts no longer overlap with the side stream"
