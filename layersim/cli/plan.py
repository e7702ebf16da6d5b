"""The `plan` command."""

import sys
from typing import Annotated, Any

from typer import Exit, Option

import layersim
from layersim.cli import lists
from layersim.cli import options as o
from layersim.cli.output import check_format, page_path, print_answer, print_error, progress
from layersim.report.layouts import headline
from layersim.report.terminal.layouts import print_ranking


@o.with_step_options(
    *("gpus", "mode", "ttft", "tpot", "global_batch", "input", "output", "seqlens", "chunk", "prefix", "dtype"),
    *("kv_dtype", "gpu", "inter_node_bandwidth", "preset", "host_us", "draft", "accepted", "optimizer_state"),
    *("routing", "all2all"),
)
def plan(
    model: o.Model,
    gpus: Annotated[int, Option(metavar="N", help="The GPUs to lay the model out over.")],
    mode: Annotated[str, Option(help="serve or train.")] = "serve",
    ttft: Annotated[float | None, Option(metavar="MS", help="The longest mean time to the first token.")] = None,
    tpot: Annotated[float | None, Option(metavar="MS", help="The longest mean time for each further token.")] = None,
    global_batch: Annotated[
        str | None, Option(metavar="N", help="Sequences in each optimizer step. By default, --seqlens for each GPU.")
    ] = None,
    fail_unmet: Annotated[bool, Option("--fail-unmet", help="Exit 1 if no layout meets the target and fits.")] = False,
    backend: o.Backends = None,
    what_if: o.WhatIf = None,
    html: o.Html = None,
    json: o.Json = False,
    markdown: o.Markdown = False,
    **options: Any,
) -> None:
    """Rank the layouts of N GPUs by tokens a second for each GPU. --dtype, --gpu and --all2all take lists."""
    check_format(json, markdown)
    page = page_path(html, inputs=[model])
    listed = (name for name in ("dtype", "gpu", "all2all") if options[name] is not None)
    options |= {name: lists.SPLITTERS[name](options[name]) for name in listed}
    with progress() as update:
        ranking = layersim.plan(
            model,
            gpus,
            mode=mode,
            ttft=ttft,
            tpot=tpot,
            global_batch=global_batch,
            backends=o.pairs("--backend", backend, "gdn=fla"),
            what_if=o.pairs("--what-if", what_if, "gdn=2.5x"),
            progress=update,
            **options,
        )
    print_answer(ranking, print_ranking, json, page, markdown=markdown)
    if fail_unmet and not ranking.layouts[0].meets:
        # In a log that has both streams, the reason must follow the report.
        sys.stdout.flush()
        print_error(headline(ranking))
        raise Exit(1)
