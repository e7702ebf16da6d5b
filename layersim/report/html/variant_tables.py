"""The table of robot models' control rates."""

from collections.abc import Sequence

from layersim.report.html.markup import Markup
from layersim.report.html.table import Row, table
from layersim.report.text import format_ms, number
from layersim.spec.results.step import Result


def control_table(runs: Sequence[tuple[str, Result]]) -> Markup:
    controls = [(name, result.control) for name, result in runs if result.control]
    stages = dict.fromkeys(stage for _, control in controls for stage in control.stages_ms)
    rows = [
        Row(
            [
                name,
                *(number(hz, "{:,.1f}".format) for hz in (control.hz, control.eager_hz)),
                *(number(ms, format_ms) for ms in (control.graph_ms, *map(control.stages_ms.get, stages))),
                *(number(count, str) for count in (control.views, control.steps)),
            ]
        )
        for name, control in controls
    ]
    rates = (">Hz with CUDA graphs", ">Hz eager", ">graph ms")
    return table(("run", *rates, *(f">{stage} ms" for stage in stages), ">views", ">steps"), rows)
