import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import layersim
from layersim.cli import main, output
from layersim.spec.results.saved import read_result

FORMATS = Path(__file__).parents[1] / "data" / "formats"
RESULT, COMPARISON, TUNING = (FORMATS / f"{kind}-schema-1.json" for kind in ("result", "comparison", "tuning"))
STEP = ("qwen35-2b", "--gpu", "h200")


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["layersim", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


def save(name, result):
    Path(name).write_text(json.dumps(result.to_dict()))


@pytest.mark.parametrize(
    "asked", [("run", *STEP), ("compare", *STEP, "--backend", "gdn=fla,flash_qla"), ("tune", *STEP, "-o", "p.yaml")]
)
def test_a_saved_answer_gives_the_same_report_and_page_later(command, asked):
    _, printed, _ = command(*asked)
    code, saved, said = command(*asked, "--json", "--html", "now.html")
    assert (code, said) == (0, f"wrote {Path('now.html').resolve()}\n")
    Path("saved.json").write_text(saved)
    assert command("report", "saved.json", "--html", "later.html")[:2] == (0, printed)
    assert Path("later.html").read_text() == Path("now.html").read_text()


@pytest.mark.parametrize("path", [RESULT, COMPARISON, TUNING], ids=lambda path: path.stem)
def test_files_of_schema_1_are_reported(command, path):
    code, printed, _ = command("report", path, "--html", "page.html")
    assert code == 0
    assert "qwen35-2b" in printed
    assert Path("page.html").read_text().endswith("</html>\n")


def test_a_sweep_is_reported_from_its_folder_as_from_its_own_command(command):
    points = "--only", "model=qwen35-2b", "--only", "tp=1,2"
    assert (
        command(
            "sweep", "qwen35-prefill", "--gpu", "h200", "--plot", "none", *points, "--html", "now.html", "-o", "out"
        )[0]
        == 0
    )
    code, printed, _ = command("report", "out/results.json", "--html", "later.html")
    assert code == 0
    assert "6 points" in printed
    assert "wrote" not in printed
    assert Path("later.html").read_text() == Path("now.html").read_text()


def test_runs_of_one_workload_get_a_speedup(command):
    before = read_result(RESULT)
    save("before.json", before)
    save("after.json", replace(before, ops=tuple(replace(row, ms=row.ms / 2) for row in before.ops)))
    _, printed, _ = command("report", "before.json", "after.json", "--html", "page.html")
    assert "speedup" in printed
    assert "2.000x" in printed
    assert "mislead" not in printed
    assert "No op has another backend" in printed
    assert "after.json makes the GPU&#x27;s work 2.000x as fast (45.57 to 22.79 ms)" in Path("page.html").read_text()


def test_the_backends_and_versions_that_differ_are_listed(command):
    before = read_result(RESULT)
    ops = [replace(row, backend="fla") if row.op == "gdn" else row for row in before.ops]
    ops = [replace(row, backend="liger") if (row.op, row.block) == ("norm", "mlp") else row for row in ops]
    save("before.json", before)
    save("after.json", replace(before, ops=tuple(ops), versions=before.versions | {"torch": "2.16.0"}))
    printed = command("report", "before.json", "after.json", "--html", "page.html")[1]
    page = re.search(r"Backends and versions(.*?)</section>", Path("page.html").read_text())[1]
    for text in (" ".join(printed.split()), " ".join(re.sub("<.*?>", " ", page).split())):
        assert "gdn backend flashinfer fla " in text
        assert "liger in mlp" in text
        assert "torch version 2.11.0 2.16.0" in text
        assert "linear backend" not in text and "vllm version" not in text


def test_a_step_on_more_replicas_does_more_work_and_gets_no_speedup(command):
    alone = read_result(FORMATS / "result-train-schema-1.json")
    for dp in (1, 4):
        options = replace(alone.training.options, dp=dp)
        save(f"dp{dp}.json", replace(alone, training=replace(alone.training, options=options)))
    printed = " ".join(command("report", "dp1.json", "dp4.json")[1].split())
    assert "time ratio" in printed
    assert "4 replicas (dp4.json)" in printed


def test_files_of_one_name_keep_their_folders(command):
    for folder in ("old", "new"):
        os.mkdir(folder)
        save(f"{folder}/run.json", read_result(RESULT))
    assert {"old/run.json", "new/run.json"} < set(command("report", "old/run.json", "new/run.json")[1].split())


def test_runs_on_different_cards_get_a_warning_instead(command):
    save("a.json", read_result(RESULT))
    save("[red]b\x1b.json", replace(read_result(RESULT), gpu="h200"))
    _, printed, _ = command("report", "a.json", "[red]b\x1b.json", "--html", "page.html")
    for text in (" ".join(printed.split()), Path("page.html").read_text()):
        assert r"differ in card, so a speedup would mislead: h100 (a.json); h200 ([red]b\x1b.json)" in text
        assert "time ratio" in text


@pytest.mark.parametrize(
    ("files", "message"),
    [((RESULT, RESULT), "named twice"), ((RESULT, COMPARISON), "not a single run"), (("gone.json",), "cannot read")],
)
def test_bad_files_are_refused(command, files, message):
    code, printed, said = command("report", *files, "--html", "page.html")
    assert (code, printed, os.listdir()) == (2, "", [])
    assert message in said


@pytest.mark.parametrize("name", ["run", "compare", "tune"])
@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("", "empty"),
        (".", "names a folder"),
        ("new/", "names a folder"),
        ("missing/page.html", "folder does not exist"),
        ("result.json", "place of a .json file"),
        ("pipe", "not an ordinary file"),
        ("x" * 300, "too long"),
    ],
    ids=["empty", "folder", "slash", "no-folder", "json", "pipe", "long"],
)
def test_a_bad_path_is_refused_before_any_work(command, monkeypatch, name, path, message):
    os.mkfifo("pipe")
    for study in ("simulate", "compare", "tune"):
        monkeypatch.setitem(vars(layersim), study, lambda *_, **__: pytest.fail("the work began"))
    code, _, said = command(name, *STEP, "--html", path)
    assert (code, os.listdir()) == (2, ["pipe"])
    assert message in said


def test_an_input_is_not_overwritten(command):
    save("saved", read_result(RESULT))
    assert "also an input" in command("report", "saved", "--html", "./saved")[2]
    assert read_result("saved") == read_result(RESULT)


def test_a_full_disk_loses_neither_the_answer_nor_the_old_page(command, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    command("report", COMPARISON, "--html", "page.html")
    old = Path("page.html").read_text()
    monkeypatch.setattr(os, "fsync", full)
    code, printed, said = command("report", RESULT, "--html", "page.html")
    assert (code, os.listdir(), Path("page.html").read_text()) == (2, ["page.html"], old)
    assert "45.57 ms" in printed
    assert "No space left" in said


def test_a_closed_pipe_does_not_lose_the_page(tmp_path):
    def closed(*_):
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        output.print_answer(read_result(RESULT), closed, page=tmp_path / "page.html")
    assert "45.57 ms" in (tmp_path / "page.html").read_text()


def test_reporting_needs_no_torch(tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "layersim",
        "report",
        COMPARISON,
        "--html",
        tmp_path / "p.html",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=FORMATS.parents[2])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "layersim.report.html" in imported
    assert "torch" not in imported
