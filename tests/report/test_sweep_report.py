import csv
import io
import json
from dataclasses import replace
from xml.etree import ElementTree

from rich.console import Console

from layersim.report.sweep import print_sweep
from layersim.report.sweep_files import csv_text, write_files
from layersim.spec.sweep import Sweep, SweepRow

NAMES = ("=1+1", "[bold]x[/]\x1b[2J", r"_$\frac$ <b>")


def row(name, tokens, **figures):
    figures = figures or {"status": "ok", "ms": tokens / 1000, "gpu": "h200", "source": "measured"}
    labels = {"seqlens": str(tokens), "variant": name}
    return SweepRow(labels=labels, settings={"seqlens": tokens}, backend="fla", tokens=tokens, **figures)


ROWS = (*(row(name, n) for n in (64, 128) for name in NAMES), row(NAMES[0], 256, status="failed", reason=" @SUM(1)\nx"))
SWEEP = Sweep("mine", "op", "", ("seqlens", "variant"), "seqlens", ROWS)


def test_no_cell_of_the_csv_is_a_formula():
    records = list(csv.DictReader(io.StringIO(csv_text(SWEEP))))
    assert [record["ms"] for record in records] == ["0.064"] * 3 + ["0.128"] * 3 + [""]
    assert (records[0]["label.variant"], records[-1]["reason"]) == ("'=1+1", "' @SUM(1) x")


def test_the_terminal_shows_names_as_text_and_failed_points_with_their_reason():
    console = Console(file=io.StringIO(), width=100)
    print_sweep(SWEEP, console)
    text = console.file.getvalue()
    assert "[bold]x[/]" in text and "\x1b" not in text
    assert ["128", "0.128", "0.128", "0.128"] in [line.split() for line in text.splitlines()]
    assert "failed (256, =1+1):  @SUM(1) x" in text


def test_the_files_hold_the_result_and_replace_earlier_plots(tmp_path):
    (tmp_path / "results-plot-2.svg").touch()
    sweep = replace(SWEEP, folder=str(tmp_path))
    written = write_files(sweep, "svg")
    assert sorted(written.files) == sorted(map(str, tmp_path.iterdir()))
    assert json.loads((tmp_path / "results.json").read_text()) == sweep.to_dict()
    assert ElementTree.parse(tmp_path / "results-plot-1.svg").getroot().tag.endswith("svg")


def test_a_folder_that_cannot_be_written_costs_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    written = write_files(replace(SWEEP, folder=str(tmp_path / "file")), "none")
    assert (written.rows, written.files) == (ROWS, ())
    assert "cannot write to" in written.warnings[0]
