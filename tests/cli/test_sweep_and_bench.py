import json

from typer.testing import CliRunner

from layersim.cli import app


def invoke(command):
    return CliRunner().invoke(app, command.split())


def test_a_dry_run_lists_one_object_for_each_point_and_backend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    points = json.loads(
        invoke("sweep gdn-backward --dry-run --json --only value_heads=32,64 --only seqlens=16k").stdout
    )
    assert [(p["labels"]["heads"], p["backend"], p["tokens"], p["reason"]) for p in points] == [
        (heads, backend, 16384, None) for heads in ("32 heads", "64 heads") for backend in ("flash_qla", "fla")
    ]
    assert list(tmp_path.iterdir()) == []


def test_a_sweep_prints_its_card_and_versions_and_leaves_its_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = invoke("sweep rmsnorm --gpu h100 --only batch=4 --only hidden=4096 --only residual=true")
    assert done.exit_code == 0
    assert "in-layer estimates for H100" in done.stdout and "flashinfer-python 0." in done.stdout
    folder = tmp_path / "sweeps" / "rmsnorm-h100-estimated"
    assert (folder / "results-plot-1.png").read_bytes().startswith(b"\x89PNG")
    assert len((folder / "results.csv").read_text().splitlines()) == 1 + 5 * 5


def test_bench_fails_only_for_a_backend_that_was_named():
    command = "bench gdn --model qwen35-2b --dim key_dim=64 --gpu h200"
    every, named = invoke(command), invoke(f"{command} --backend gdn=fla,flash_qla")
    assert (every.exit_code, named.exit_code) == (0, 1)
    assert "skipped (flash_qla): it needs key_dim 128, not 64" in named.stdout
