"""The `compare` command."""

from typing import Annotated, Any

from typer import Option

import layersim
from layersim.cli import options as o
from layersim.cli.output import page_path, print_answer, progress
from layersim.report.terminal.comparison import print_comparison


@o.with_step_options()
def compare(
    model: o.Model,
    tp: o.TpList = None,
    backend: o.Backends = None,
    what_if: o.WhatIf = None,
    rounds: Annotated[int, Option(help="How often each variant is measured.")] = 3,
    html: o.Html = None,
    json: o.Json = False,
    **options: Any,
) -> None:
    """Set a kernel's speedup beside the model's.

    Give a list, as in --backend gdn=fla,flashinfer. The first variant is the baseline.

    Lists also go with --tp, --dtype, --mixer, --ssd-chunk, --preset, --gates, --routing, --host-us and --what-if.
    """
    page = page_path(html, inputs=[model])
    listable = ("dtype", "mixer", "ssd_chunk", "preset", "gates", "routing", "host_us")
    lists = {name: o.listed(options[name]) for name in listable if options[name] is not None}
    with progress() as update:
        comparison = layersim.compare(
            model,
            tp=o.counts("--tp", tp) or None,
            backends=o.listed_pairs("--backend", backend, "gdn=fla,flashinfer"),
            what_if=o.listed_pairs("--what-if", what_if, "gdn=2.5x"),
            rounds=rounds,
            progress=update,
            **(options | lists),
        )
    print_answer(comparison, print_comparison, json, page)
