import json
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.collections import PathCollection
from PIL import Image

from layersim.report import sweep_plots
from layersim.spec.results.sweep import Sweep, SweepRow
from scripts import benchmark_plots


def row(labels, tokens, **settings):
    figures = {"status": "ok", "ms": tokens / 1000, "gpu": "h200", "source": "measured"}
    return SweepRow(labels=labels, settings={"seqlens": tokens, **settings}, backend="", tokens=tokens, **figures)


def drawn(rows, x):
    sweep = Sweep("mine", "op", "", tuple(rows[0].labels), x, tuple(rows))
    series = list(dict.fromkeys(row.labels[sweep.axes[-1]] for row in rows))
    figure = sweep_plots._page(sweep, [("", rows)], x or sweep.axes[-1], series)
    figure.draw_without_rendering()
    return figure


LENGTHS = [row({"size": str(n), "backend": name}, n, backend=name) for n in (64, 256) for name in "ab"]


def test_lengths_are_joined_along_the_token_count():
    (axes,) = drawn(LENGTHS, "size").axes
    assert [(list(line.get_xdata()), line.get_linestyle()) for line in axes.lines] == [([64, 256], "-")] * 2


def test_curves_are_logarithmic_and_break_at_a_failed_point():
    rows = [row({"size": str(n), "backend": "a"}, n) for n in (64, 256, 1024)]
    (axes,) = drawn([rows[0], replace(rows[1], status="failed", ms=None, source=None), rows[2]], "size").axes
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    np.testing.assert_equal(axes.lines[0].get_ydata(), [0.064, np.nan, 1.024])


@pytest.mark.parametrize("source", ["extrapolated", "projected"])
def test_an_unsure_point_is_hollow(source):
    rows = [replace(LENGTHS[0], source=source), *LENGTHS[1:]]
    (hollow,) = (line for line in drawn(rows, "size").axes[0].lines if line.get_markerfacecolor() == "white")
    np.testing.assert_equal(hollow.get_ydata(), [0.064, np.nan])
    assert [bar.get_facecolor()[3] for bar in drawn(rows[:2], None).axes[0].patches] == [0, 1]


def test_a_step_that_waits_for_the_host_is_drawn_beside_the_gpus_time():
    rows = [replace(each, host_ms=0.1, step_ms=max(0.1, each.ms)) for each in LENGTHS[::2]]
    lines = drawn(rows, "size").axes[0].lines
    assert [(line.get_linestyle(), list(line.get_ydata())) for line in lines] == [
        ("-", [0.064, 0.256]),
        ("--", [0.1, 0.256]),
    ]


def test_models_of_different_lengths_keep_their_order_and_no_marker_hides_another():
    rows = [row({"model": m, "dtype": d}, n, model=m, dtype=d) for m, n in (("big", 900), ("small", 50)) for d in "ab"]
    (axes,) = drawn(rows, "model").axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["big", "small"]
    assert {line.get_linestyle() for line in axes.lines} == {"None"}
    assert len({place for line in axes.lines for place in line.get_xdata()}) == 4


def test_a_single_axis_gives_named_bars_or_one_curve_of_lengths():
    names = [f"kernel {number}" for number in range(34)]
    figure = drawn([row({"kernel": name}, 64, backend=name) for name in names], None)
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == names
    assert ([bar.get_width() for bar in figure.axes[0].patches], figure.legends) == (pytest.approx([0.064] * 34), [])
    (line,) = drawn([row({"seqlens": str(n)}, n) for n in (64, 256)], None).axes[0].lines
    assert list(line.get_xdata()) == [64, 256]


def test_a_legend_of_long_names_stays_inside_the_picture():
    figure = drawn([row({"size": "64", "backend": f"a backend with a long name {n}"}, 64) for n in range(8)], "size")
    assert figure.legends[0].get_window_extent().width < figure.bbox.width


def test_a_what_if_is_ringed_or_hatched():
    rows = [replace(LENGTHS[0], settings=LENGTHS[0].settings | {"what_if.gdn": "2x"}), *LENGTHS[1:]]
    curves, bars = drawn(rows, "size"), drawn(rows[:2], None)
    assert [list(ring.get_offsets()[:, 1].compressed()) for ring in curves.findobj(PathCollection)] == [[0.064]]
    assert [bool(bar.get_hatch()) for bar in bars.axes[0].patches] == [True, False]
    assert "upper bound" in curves.get_suptitle()


def saved(folder, rows):
    sweep = Sweep("mine", "op", "", ("size", "backend"), "size", tuple(rows))
    (folder / "results.json").write_text(json.dumps(sweep.to_dict()))
    return [str(folder), "--out", str(folder / "images")]


def test_the_docs_pictures_are_redrawn_from_a_sweeps_folder(tmp_path):
    assert benchmark_plots.main(saved(tmp_path, LENGTHS)) == 0
    with Image.open(tmp_path / "images" / "mine.png") as picture:
        assert picture.mode == "P"


def test_the_docs_pictures_are_never_of_estimates(tmp_path, capsys):
    with pytest.raises(SystemExit):
        benchmark_plots.main(saved(tmp_path, [replace(row, source="estimated") for row in LENGTHS]))
    assert "measured times only" in capsys.readouterr().err
