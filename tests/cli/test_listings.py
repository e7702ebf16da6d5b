import json
import re

import pytest
from typer.testing import CliRunner

from layersim.cli import app


def output(*args):
    done = CliRunner().invoke(app, args, catch_exceptions=False)
    assert done.exit_code == 0
    return done.stdout


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr("layersim.step.target.has_driver", lambda: False)


@pytest.mark.parametrize(("command", "word"), [("--help", "verify"), ("models", "qwen35-122b")])
def test_it_answers_without_importing_torch(shell, command, word):
    done = shell(command, PYTHONPROFILEIMPORTTIME="1")
    assert done.returncode == 0 and word in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported


def test_version():
    assert re.fullmatch(r"layersim \d+\.\d+\S*\n", output("--version"))


def test_a_batch_is_written_as_other_counts_are():
    assert len(json.loads(output("show", "tiny", "--seqlens", "2", "--batch", "1k", "--json"))["seqlens"]) == 1024
    bench = "bench swiglu --dim width=8 --backend torch --seqlens 2 --batch 1k --dry-run --json"
    assert json.loads(output(*bench.split()))[0]["tokens"] == 2048


def test_models():
    names = {config["name"] for config in json.loads(output("models", "--json"))}
    assert names >= {"tiny", *(f"qwen35-{size}b" for size in (0.8, 2, 4, 9, 27, 35, 122, 397))}


@pytest.mark.parametrize(
    ("model", "tp", "parameters"), [("qwen35-0.8b", 1, 752_393_024), ("qwen35-122b", 4, 122_111_526_912)]
)
def test_show_counts_the_whole_models_parameters_and_one_ranks(model, tp, parameters):
    shown = json.loads(output("show", model, "--tp", str(tp), "--json"))
    assert shown["parameters"] == parameters
    assert sum(block["parameters"] for block in shown["blocks"]) == shown["rank_parameters"]
    # Every rank holds the norms and routers whole.
    assert parameters <= tp * shown["rank_parameters"] < 1.01 * parameters
    assert shown["memory_gib"]["weights"] == pytest.approx(2 * shown["rank_parameters"] / 2**30, rel=1e-3)


def test_backends_says_why_not_and_how_to_install():
    found = {(row["op"], row["backend"]): row for row in json.loads(output("backends", "--json"))}
    assert {name for op, name in found if op == "gdn"} >= {"torch", "fla", "flash_qla", "flashinfer", "vllm"}
    assert found["gdn", "torch"]["available"]
    qla = found["gdn", "flash_qla"]
    assert not qla["available"] and "needs an NVIDIA GPU" in qla["reason"]
    assert qla["version"] or 'pip install ".[flash-qla]"' in qla["reason"]


@pytest.mark.parametrize("args", [["models"], ["backends"], ["show", "qwen35-397b", "--tp", "8", "--ep"]], ids=" ".join)
def test_listings_fit_100_columns(args):
    assert 40 < max(map(len, output(*args).splitlines())) <= 100
