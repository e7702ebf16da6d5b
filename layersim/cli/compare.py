"""The `compare` command."""

import sys
from typing import Annotated, Any

from typer import Context, Exit, Option

import layersim
from layersim.cli import gate, lists
from layersim.cli import options as o
from layersim.cli.output import check_format, page_path, print_answer, print_error, progress
from layersim.report.detail import Detail
from layersim.report.terminal.comparison import print_comparison
from layersim.report.text import printable


@o.with_step_options()
def compare(
    context: Context,
    model: o.Model,
    tp: o.TpList = None,
    ep: lists.EpList = False,
    backend: o.Backends = None,
    what_if: o.WhatIf = None,
    timings: o.Timings = None,
    rounds: Annotated[int, Option(help="How often each variant is measured.")] = 3,
    fail_below: Annotated[
        str | None, Option(metavar="X", help="Exit 1 if a variant's GPU speedup is below X, as 1.02.")
    ] = None,
    all_rows: Annotated[bool, Option("--all", help="On the page, also list the rows under 0.5%.")] = False,
    html: o.Html = None,
    json: o.Json = False,
    markdown: o.Markdown = False,
    **options: Any,
) -> None:
    """Set a kernel's speedup beside the model's. Exits 1 if a named variant fails.

    Give a list, as in --backend gdn=fla,flashinfer, --gpu h100,h200 or --ep off,on. The first variant is the baseline.

    Lists also go with --dtype, --mixer, --ssd-chunk, --preset, --gates, --routing, --host-us and --what-if.

    Layouts take lists of --tp, --dp, --pp, --cp, --expert-ranks, --all2all and --checkpoint-policy.

    Serving takes lists of --prefix, --kv-dtype, --draft, --accepted, --input, --output, --concurrency, --rate and
    --requests.

    In a list for --freeze, + joins the stages of one variant: --freeze none,vision,vision+language.
    """
    check_format(json, markdown)
    model, eps = lists.model_and_ep([model, *context.args], ep)
    page, least = page_path(html, inputs=[model]), gate.parse_least_speedup(fail_below)
    values: dict[str, list[Any]] = {**lists.option_lists(options), "ep": eps}
    options |= {name: own if len(own) > 1 else own[0] for name, own in values.items()}
    with progress() as update:
        comparison = layersim.compare(
            model,
            tp=o.counts("--tp", tp) or None,
            backends=o.listed_pairs("--backend", backend, "gdn=fla,flashinfer"),
            what_if=o.listed_pairs("--what-if", what_if, "gdn=2.5x"),
            timings=timings,
            rounds=rounds,
            progress=update,
            **options,
        )
    print_answer(comparison, print_comparison, json, page, markdown=markdown, detail=Detail(all_rows))
    # In a log that has both streams, the reasons must follow the report.
    sys.stdout.flush()
    for remark in gate.hidden_passes(comparison, least):
        print("note:", printable(remark), file=sys.stderr)
    reasons = list(gate.failures(comparison, least))
    for reason in reasons:
        print_error(reason)
    if reasons:
        raise Exit(1)
