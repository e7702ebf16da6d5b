"""layersim replaces and deletes only the files that it wrote."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import layersim
from layersim.estimate import own_links
from layersim.report.sweep_files import write_files
from layersim.spec.io.files import shipped
from layersim.studies import sweep, tune
from layersim.studies.calibrate.link_table import calibrate_links
from tests.cli.test_report import FORMATS, RESULT, STEP, command  # noqa: F401

BENCH = ("bench", "swiglu", "--dim", "width=1024", "--gpu", "h200", "--out", ".")
SWEEP = ("sweep", "rmsnorm", "--only", "batch=4", "--only", "hidden=4096", "--gpu", "h200", "--out", ".")
TUNED = (FORMATS / "preset-schema-1.yaml").read_text()


@pytest.fixture
def run(command):  # noqa: F811
    return command


@pytest.fixture
def no_work(monkeypatch):
    def began(*_, **__):
        pytest.fail("the work began")

    monkeypatch.setitem(vars(layersim), "simulate", began)
    monkeypatch.setattr(tune, "rank_backends", began)
    monkeypatch.setattr(sweep, "_run_shared", began)


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def users_plot(name):
    Figure().savefig(name, dpi=110)


@pytest.mark.parametrize(
    ("asked", "name", "text"),
    [
        (
            ("tune", "m.yaml", "--gpu", "h200", "-o", "m.yaml"),
            "m.yaml",
            (shipped("model_configs") / "tiny.yaml").read_text(),
        ),
        (("tune", *STEP, "-o", "p.yaml"), "p.yaml", "schema: 1\ndescription: mine\nbackends:\n  gdn: fla\n"),
        (("tune", *STEP, "-o", "p.yaml"), "p.yaml", TUNED + "# fla hangs on our cluster\n"),
        (("run", *STEP, "--html", "train.py"), "train.py", "import layersim\n"),
        (("report", RESULT, "--html", "index.html"), "index.html", "<!doctype html>\n<title>On layersim</title>"),
        ((*SWEEP, "--plot", "none"), "results.csv", '"backend","ms"\n"mine",1\n'),
        (SWEEP, "results.json", RESULT.read_text()),
        (BENCH, "results.csv", "name,score\n"),
        ((*BENCH, "--plot", "svg"), "results-plot-1.svg", None),
        (BENCH, "results-plot-1.png", None),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_a_users_file_is_refused_before_the_work(run, no_work, asked, name, text):
    Path(name).write_text(text) if text else users_plot(name)
    before = contents()
    code, printed, said = run(*asked)
    assert (code, printed, contents()) == (2, "", before)
    assert f"{name}': it exists and is not a" in said


def test_a_link_does_not_lead_around_the_check(run, no_work):
    Path("train.py").write_text("import layersim\n")
    Path("page.html").symlink_to("train.py")
    assert run("run", *STEP, "--html", "page.html")[0] == 2


def test_a_sweep_deletes_only_its_own_earlier_plots(run):
    for plot in ("png", "svg"):
        run(*BENCH, "--plot", plot)
    shutil.copy("results-plot-1.png", "results-plot-final.png")
    users_plot("results-plot-2.png")
    assert run(*BENCH, "--plot", "none")[0] == 0
    assert set(contents()) == {"results.csv", "results.json", "results-plot-final.png", "results-plot-2.png"}


@pytest.mark.parametrize("released", [True, False], ids=["version-0.1", "this-version"])
def test_its_own_files_are_replaced(run, released):
    def write_all(card):
        for asked in (BENCH, (*BENCH, "--plot", "svg"), ("tune", *STEP, "-o", "preset.yaml", "--html", "page.html")):
            assert run(*asked, "--gpu", card)[0] == 0

    shutil.unpack_archive(FORMATS / "outputs-0.1.tar.gz") if released else write_all("h200")
    before = contents()
    write_all("h100")
    assert len(before) == 6
    assert [name for name, data in contents().items() if before[name] == data] == []


def test_an_empty_file_as_from_mktemp_is_written_to(run):
    Path("tmp.x1").touch()
    assert run("report", RESULT, "--html", "tmp.x1")[0] == 0


def test_a_file_that_appears_during_a_sweep_stays_and_so_does_the_result(tmp_path):
    result = layersim.bench("swiglu", dims={"width": 1024}, gpu="h200")
    (tmp_path / "results.csv").write_text("mine")
    written = write_files(replace(result, folder=str(tmp_path)), "none")
    assert (written.rows, (tmp_path / "results.csv").read_text()) == (result.rows, "mine")
    assert "results.csv" in written.warnings[-1]


@pytest.mark.parametrize("text", ["my bookmarks\n", '{"schema":2,"groups":[]}'])
def test_a_link_table_is_not_measured_over_another_file(tmp_path, text):
    own_links.path_of("cpu", tmp_path).write_text(text)
    with pytest.raises(layersim.LayersimError, match="is not a link table of schema 1"):
        calibrate_links(sweep.CPU, None, tmp_path, 1, print)
