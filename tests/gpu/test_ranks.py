import pickle

import pytest

from layersim.measure.ranks.links import GPU_BYTES
from tests.measure.ranks.launching import torchrun

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rank")
    done = torchrun("tests.gpu.one_rank", folder, ranks=1)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return pickle.loads((folder / "found.pickle").read_bytes())


@pytest.mark.parametrize("mode", ["prefill", "train"])
def test_one_rank_is_timed_in_an_nccl_group(found, mode):
    result = found[mode]
    assert result.source == "measured" and result.gpu != "cpu"
    assert result.ranks.compute_ms == pytest.approx((result.compute_ms,))
    assert result.comm_ms == 0 and result.launches > 100 and result.load.clock_mhz > 100


def test_the_rank_leaves_its_trace(folder):
    assert [path.name for path in (folder / "traces").iterdir()] == ["tiny-tp1.0.pt.trace.json.gz"]


def test_collectives_run_and_their_gpu_work_goes_to_their_label(found):
    same, events = found["collectives"]
    assert same == [True] * 3
    assert events


def test_links_are_timed_on_the_gpu(found):
    times_ms = found["measure_links"]
    assert len(times_ms) == 3 * len(GPU_BYTES)
    # Among one rank, a gather is a copy.
    assert times_ms[1, "all_gather", GPU_BYTES[-1]] > 5 * times_ms[1, "all_gather", GPU_BYTES[0]] > 0
