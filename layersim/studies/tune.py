"""The fastest backend for each op."""

import os
import re
from typing import Any

from layersim.backends.selection import with_fallbacks
from layersim.measure.workers.worker import Progress, quiet
from layersim.ops import OPS
from layersim.spec.errors import LayersimError
from layersim.spec.io.own_files import TUNED_PRESET
from layersim.spec.request.options import ModelSource, Request, make_request, parse_option, require_effect
from layersim.spec.request.presets import load_preset, write_preset
from layersim.spec.request.workload import describe_seqlens
from layersim.spec.results.comparison import Tuning
from layersim.step.fastest import APART
from layersim.step.setup import Setup, preset_for
from layersim.step.target import card_to_measure
from layersim.studies.compare.statistics import DEFAULT_ROUNDS, Candidate, run_comparison
from layersim.studies.evaluate import rank_backends, setup_of, with_fastest

File = str | os.PathLike[str]

_LENGTH = re.compile(r"[-+\s]*[0-9][-\N{EN DASH}0-9,._\skKmM]*")
"""It also matches `0` and a reversed range, so that those are refused and do not become files."""


def tune(
    model: ModelSource,
    *,
    save: File | None = None,
    output: File | int | None = None,
    progress: Progress = quiet,
    **options: Any,
) -> Tuning:
    """Takes `simulate`'s options, and writes the preset to `save` if that is given.

    `output` names that file too, unless the mode is `serve` and it is a length or a range.
    """
    file, length = file_and_length(save, output, options.get("mode"))
    request = make_request(model, output=length, **options)
    require_effect(options, [request])
    if request.what_if or request.trace:
        raise LayersimError("tune takes no --what-if, --timings or --trace; use them with run")
    if any(":" in name for name in request.backends.values()):
        raise LayersimError("a preset cannot name a function; give the kernel an entry point instead")
    if file is not None:
        TUNED_PRESET.check(file)
    before = setup_of(request, card_to_measure(request.gpu, request.device, progress))
    ranking, warnings = rank_backends(before, progress)
    after = with_fastest(before, ranking, warnings)
    # Fused ops that ran unfused here are set to torch, so that the preset does not select a kernel that was not timed.
    apart = {op: "torch" for _, op in sorted(site for part in after.parts for site in part.plan.precision.apart)}
    # The parts of a fused op are listed too, for the shapes that its kernel declines.
    parts = {entry.op: entry.fastest for entry in ranking if entry.current != APART}
    backends = apart | parts | {op: name for (_, op), name in after.choice.items()}
    if file is not None:
        how = "estimated" if before.estimator else "measured"
        subject = f"{request.rank.subject}, {_describe_workload(request)}"
        separate = before.plan.mode.separate_projections
        engine = load_preset(request.preset).engine if request.preset and not request.fastest else None
        entries = {op: _entry(op, name, before) for op, name in backends.items()}
        write_preset(file, entries, f"{subject}, {how} on {before.card.name}", separate, engine)
    candidates = [Candidate(before.preset, before), Candidate(after.preset, after)]
    comparison = run_comparison(candidates, (), DEFAULT_ROUNDS, progress)
    return Tuning(backends, tuple(ranking), comparison, None if file is None else os.fspath(file))


def _entry(op: str, name: str, before: Setup) -> str | list[str]:
    shapes = {call.shape for part in before.parts for call in part.plan.calls if call.op == op}
    names = with_fallbacks(OPS[op], name, shapes, preset_for(before.parts[0].request, before.card))
    return names if len(names) > 1 else name


def file_and_length(save: File | None, output: File | int | None, mode: object) -> tuple[File | None, str | None]:
    """Tells the two meanings of `output` apart, and returns the preset's file and the answers' length."""
    if output is None:
        return save, None
    serving = parse_option("mode", mode) == "serve"
    if not isinstance(output, str | os.PathLike) or (serving and isinstance(output, str) and _LENGTH.fullmatch(output)):
        return save, str(output)
    if save is not None:
        raise LayersimError(
            f"--output {os.fspath(output)} and --save both name the preset's file; give one of them, or with "
            "--mode serve give --output a length such as 1024"
        )
    return output, None


def _describe_workload(request: Request) -> str:
    step = f"{'training on' if request.training else f'{request.mode} of'} {describe_seqlens(request.seqlens)}"
    parts = [f"serving {request.stream.describe()}" if request.stream else step, *request.drafts.describe()]
    parts += [f"a cached prefix of {request.prefix:,}"] if request.prefix else []
    return ", ".join(parts + ["FP8 KV cache"] * (request.kv_dtype == "fp8"))
