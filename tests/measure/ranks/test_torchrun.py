"""The command line under torchrun."""

import gzip
import json

import pytest

import layersim
from layersim.spec.results.saved import read_result
from tests.measure.ranks.launching import on_two_nodes, torchrun

RUN = "layersim", "run", "tiny", "--tp", 2, "--device", "cpu", "--seqlens", 16


def test_the_slowest_rank_is_reported_once_and_each_leaves_a_trace(tmp_path):
    page, traces, saved = tmp_path / "page.html", tmp_path / "traces", tmp_path / "result.json"
    slow = "--backend", "swiglu=tests.measure.ranks.kernels:slow_on_rank_1"
    done = torchrun(*RUN, *slow, "--json", "--html", page, "--trace", traces)
    assert done.returncode == 0, done.stderr
    saved.write_text(done.stdout)
    result = read_result(saved)
    assert result.ranks.slowest == 1
    assert result.compute_ms == pytest.approx(result.ranks.compute_ms[1])
    # Rank 0 waits 0.1 s in each of the 8 layers, and that is not communication.
    assert result.compute_ms > 800 > result.comm_ms > 0
    collectives = [row for row in result.ops if row.collective]
    assert {(row.op, row.source) for row in collectives} == {("all_reduce", "measured"), ("all_gather", "measured")}
    assert sum(row.calls for row in collectives) == 2 * 8 + 2
    assert "measured between the ranks" in page.read_text()
    assert done.stderr.count("wrote ") == 3
    for rank in (0, 1):
        path = traces / f"tiny-tp2.{rank}.pt.trace.json.gz"
        assert f"wrote {path}\n" in done.stderr
        trace = json.loads(gzip.decompress(path.read_bytes()))
        assert trace["distributedInfo"] == {"rank": rank, "world_size": 2}
        assert "layersim:moe/all_reduce" in {event["name"] for event in trace["traceEvents"]}


def test_a_rank_that_dies_ends_the_job_with_one_message():
    done = torchrun(*RUN, "--backend", "swiglu=tests.measure.ranks.kernels:dies_among_the_ranks")
    assert (done.returncode, done.stdout) == (1, "")
    (message,) = (line for line in done.stderr.splitlines() if line.startswith("error:"))
    assert "rank 1: the worker was killed by SIGSEGV while running 4 layers of tiny" in message


def test_every_node_says_why_a_command_is_not_for_ranks():
    for done in on_two_nodes("layersim", "verify"):
        assert (done.returncode, done.stdout) == (2, "")
        assert "`verify` does not use several ranks, and would run 2 times" in done.stderr


def test_a_slow_node_still_hears_why_the_job_ended(tmp_path):
    for done in on_two_nodes("tests.measure.ranks.slow_node", tmp_path / "started"):
        assert done.returncode == 2
        assert "rank 0: failed after rank 1 started" in done.stderr


def test_a_script_under_torchrun_still_estimates_alone(monkeypatch):
    before = layersim.simulate("qwen35-2b", tp=2, gpu="h200")
    for name in ("TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"):
        monkeypatch.setenv(name, "4")
    assert layersim.simulate("qwen35-2b", tp=2, gpu="h200") == before
