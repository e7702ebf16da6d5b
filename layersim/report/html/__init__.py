"""A report as one page that needs nothing beside it."""

from layersim.report.html.step_pages import comparison_page, result_page, side_by_side_page, tuning_page
from layersim.report.html.sweep_page import sweep_page
from layersim.spec.results.comparison import Comparison, Tuning
from layersim.spec.results.saved import Saved
from layersim.spec.results.side_by_side import SideBySide
from layersim.spec.results.step import Result
from layersim.spec.results.sweep import Sweep

__all__ = ["Reportable", "render_page"]

Reportable = Saved | SideBySide


def render_page(answer: Reportable) -> str:
    match answer:
        case Result():
            return result_page(answer)
        case Comparison():
            return comparison_page(answer)
        case Tuning():
            return tuning_page(answer)
        case Sweep():
            return sweep_page(answer)
        case SideBySide():
            return side_by_side_page(answer)
