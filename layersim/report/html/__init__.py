"""Reports as self-contained HTML pages."""

from collections.abc import Callable
from typing import Any

from layersim.report.html.step_pages import comparison_page, result_page, side_by_side_page, tuning_page
from layersim.report.html.sweep_page import sweep_page
from layersim.report.side_by_side import SideBySide
from layersim.spec.results.comparison import Comparison, Tuning
from layersim.spec.results.saved import Saved
from layersim.spec.results.step import Result
from layersim.spec.results.sweep import Sweep

Reportable = Saved | SideBySide

_PAGES: dict[type, Callable[[Any], str]] = {
    Result: result_page,
    Comparison: comparison_page,
    Tuning: tuning_page,
    Sweep: sweep_page,
    SideBySide: side_by_side_page,
}


def render_page(answer: Reportable) -> str:
    return _PAGES[type(answer)](answer)
