"""Root ignores permissions, so a folder beneath a plain file stands for a read-only one."""

import errno
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import layersim
from layersim.measure.workers.caches import replacement_caches
from layersim.measure.workers.worker import Worker, quiet
from layersim.spec.cards import CARDS
from layersim.spec.request.options import make_request
from layersim.spec.results.step import Load
from layersim.spec.results.sweep import Figures
from layersim.step import measured
from layersim.step.setup import make_setup
from layersim.studies.sweep.saved_points import SavedPoints
from tests.estimate.made_up import linear, point, sample

WRITES_TO_TRITONS_CACHE = "__import__('triton.runtime.cache').runtime.cache.get_cache_manager('ab').put('ptx', 'k')"


@pytest.fixture
def blocked(tmp_path):
    (tmp_path / "file").touch()
    return tmp_path / "file" / "cache"


def no_space(*args, **options):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_usable_caches_stay_where_they_are_and_none_is_made(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert replacement_caches({"TRITON_CACHE_DIR": str(tmp_path / "new" / "cache")}) == {}
    assert (caplog.messages, list(tmp_path.iterdir())) == ([], [])


def test_a_read_only_home_moves_each_of_its_caches_with_one_warning(blocked, monkeypatch, caplog):
    monkeypatch.setenv("HOME", str(blocked))
    moved = replacement_caches({})
    assert {"TRITON_CACHE_DIR", "TILELANG_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "VLLM_CACHE_ROOT"} <= set(moved)
    assert replacement_caches({}) == moved
    (warning,) = caplog.messages
    assert f"cannot write to {blocked}/.triton/cache" in warning and "set TRITON_CACHE_DIR" in warning


@pytest.mark.parametrize("temporary_too", [False, True])
def test_a_full_cache_is_moved_if_there_is_room_elsewhere(tmp_path, monkeypatch, caplog, temporary_too):
    def disk_usage(folder):
        return SimpleNamespace(free=4096 if temporary_too or folder == tmp_path else 2**40)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    moved = replacement_caches({"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)})
    assert list(moved) == ([] if temporary_too else ["TORCHINDUCTOR_CACHE_DIR"])
    assert "No space left on device" in caplog.text


def test_triton_can_write_in_a_worker_whose_cache_is_read_only(blocked, caplog):
    pytest.importorskip("triton")
    worker = Worker()
    worker.environment = {"TRITON_CACHE_DIR": str(blocked)}
    try:
        assert Path(worker.call(eval, WRITES_TO_TRITONS_CACHE)).read_text() == "ptx"
    finally:
        worker.stop()
    assert str(blocked) in caplog.text


def test_without_a_temporary_folder_the_error_says_what_to_set(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", no_space)
    with pytest.raises(layersim.LayersimError, match="No space left on device; set TMPDIR"):
        Worker().start()


@pytest.mark.parametrize("full", [False, True], ids=["read-only", "full"])
def test_a_store_that_takes_no_file_costs_a_warning(blocked, tmp_path, monkeypatch, full):
    folder = tmp_path / "store" if full else blocked
    monkeypatch.setenv("LAYERSIM_STORE", str(folder))
    if full:
        monkeypatch.setattr(os, "fsync", no_space)
    # Only a GPU's times are kept, so these are made up.
    measurement = SimpleNamespace(load=Load(1980, 700), warnings=(), shared_gpu=False)
    monkeypatch.setattr(measured.SHARED, "call", lambda *args, **options: measurement)
    monkeypatch.setattr(measured, "point_of", lambda *args: point(sample(linear(128), 1.0)))
    found, (warning,) = measured.run_job(make_setup(make_request("tiny", preset="torch"), CARDS["h200"]), quiet)
    assert found is measurement
    assert warning.startswith(f"not kept: cannot write to {folder}")
    assert list(tmp_path.glob("store/*")) == []
    assert layersim.simulate("qwen35-2b", gpu="h200").total_ms > 0


def test_a_disk_that_fills_during_a_sweep_costs_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", no_space)
    saved = SavedPoints(tmp_path, {})
    saved.save("a point", Figures(ms=1.0))
    assert ["points were not saved" in warning for warning in saved.warnings] == [True]
    done = layersim.sweep("qwen35-prefill", only={"model": "qwen35-2b", "tp": 1}, gpu="h200", out=tmp_path)
    assert [row.status for row in done.rows] == ["ok"] * 3
    (warning,) = done.warnings
    assert warning.startswith(f"cannot write '{tmp_path / 'results.json'}': No space left on device")
