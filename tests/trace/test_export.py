import copy
import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hta.trace_analysis import TraceAnalysis
from torch_tb_profiler.consts import WORKER_PATTERN
from torch_tb_profiler.profiler.data import RunProfileData
from torch_tb_profiler.profiler.run_generator import RunGenerator

from layersim.spec.errors import LayersimError
from layersim.trace.attribute import attribute
from layersim.trace.export import check_folder, write_trace
from layersim.trace.labels import op_label

# Both viewers use keywords that pandas 3 deprecates.
pytestmark = pytest.mark.filterwarnings("ignore:The (copy|inplace) keyword")


def read(path):
    return json.loads(gzip.decompress(path.read_bytes()))


@pytest.fixture
def small(made):
    made.kernel("warm-up", 1, 5, 100)
    made.add("gpu_user_annotation", op_label("warm", "up"), 5, 100, pid=0, tid=13)
    made.add("user_annotation", "ProfilerStep#1", 10, 50)
    made.step("timed", 10, 30)
    made.op("mlp", "linear", 12, 10)
    made.kernel("gemm", 13, 105, 100)
    made.add("gpu_user_annotation", op_label("mlp", "linear"), 104.999, 100.002, pid=0, tid=13)
    made.add("gpu_user_annotation", "ProfilerStep#1", 105, 100, pid=0, tid=13)
    made.kernel("probe", 50, 205, 100)
    return made.trace


def test_only_the_steps_work_is_kept(small, tmp_path):
    records = read(write_trace(small, tmp_path, "tiny"))["traceEvents"]
    assert sorted((record["cat"], record["name"]) for record in records) == [
        ("cpu_op", "layersim.step:timed"),
        ("cpu_op", "layersim:mlp/linear"),
        ("gpu_user_annotation", "layersim:mlp/linear"),
        ("kernel", "gemm"),
        ("runtime", "cudaLaunchKernel"),
    ]


def test_the_export_attributes_as_the_original_which_is_left_unchanged(labelled, tmp_path):
    before = copy.deepcopy(labelled)
    exported = read(write_trace(labelled, tmp_path, "run"))
    assert labelled == before
    assert attribute(exported, "cuda") == attribute(labelled, "cuda")
    arrows = [record["ph"] for record in exported["traceEvents"] if record.get("cat") == "ac2g"]
    assert arrows.count("s") == arrows.count("f") == 679


def test_tensorboard_finds_gpu_time_for_every_label(labelled, expected, tmp_path):
    path = write_trace(labelled, tmp_path / "traces", "qwen35-0.8b")
    assert WORKER_PATTERN.match(path.name)[1] == "qwen35-0.8b"
    data = RunProfileData.parse("qwen35-0.8b", "0", str(path), str(tmp_path))
    device_us = {op.name: op.device_duration for op in data.op_list_groupby_name}
    for label, records in expected.items():
        assert device_us[label] == pytest.approx(sum(record["dur"] for record in records), abs=0.1)
        assert device_us[label] > 0
    assert device_us["aten::mm"] == pytest.approx(device_us[op_label("mlp", "linear")])
    assert device_us["layersim.step:timed"] == pytest.approx(23_450, rel=0.01)
    assert RunGenerator("qwen35-0.8b", "0", data).generate_run_profile().operation_table_by_name


def test_hta_breaks_down_kernels_and_links_their_launches(labelled, expected, tmp_path):
    label = op_label("attention", "attention")
    kernel = max(expected[label], key=lambda record: record["dur"])
    labelled["traceEvents"].append({**kernel, "cat": "gpu_user_annotation", "name": label, "args": {}})
    write_trace(labelled, tmp_path, "run")
    analysis = TraceAnalysis(trace_dir=str(tmp_path))
    by_type, by_kernel = analysis.get_gpu_kernel_breakdown(visualize=False, num_kernels=100)
    # HTA rounds each event inwards to whole microseconds.
    assert by_type["sum"].sum() == pytest.approx(23_450, abs=2 * 679)
    assert by_kernel["name"].str.contains("FlashAttnFwdSm90").any()
    assert not by_kernel["name"].str.contains("layersim").any()
    frame = analysis.t.get_trace(0)
    assert list(frame[frame["stream"] > 0]["index_correlation"] > 0) == [True] * 679
    launches = analysis.get_cuda_kernel_launch_stats(visualize=False)[0]
    assert len(launches) > 300
    assert launches["correlation"].is_unique
    assert (frame[frame["correlation"] < 0]["dur"] >= 0).all()


def test_hta_reads_two_runs_in_one_folder_as_two_ranks(labelled, tmp_path):
    paths = [write_trace(labelled, tmp_path, worker) for worker in ("fla", "flashinfer")]
    assert TraceAnalysis(trace_dir=str(tmp_path)).t.trace_files == dict(enumerate(map(str, paths)))


def test_simultaneous_writers_never_share_a_file_or_a_rank(small, tmp_path):
    first = write_trace(small, tmp_path, "run0")
    before = first.read_bytes()
    with ThreadPoolExecutor(8) as pool:
        paths = [first, *pool.map(lambda n: write_trace(small, tmp_path, f"run{n % 2}"), range(16))]
    assert first.read_bytes() == before
    assert sorted(tmp_path.iterdir()) == sorted(paths)
    assert sorted(read(path)["distributedInfo"]["rank"] for path in paths) == list(range(17))


def test_a_model_name_stays_one_file_name(small, tmp_path):
    assert write_trace(small, tmp_path, "Qwen/My model") == tmp_path / "Qwen_My_model.0.pt.trace.json.gz"


def test_a_failed_write_leaves_nothing(small, tmp_path, monkeypatch):
    def full_disk(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(LayersimError, match="No space left"):
        write_trace(small, tmp_path, "run")
    assert not list(tmp_path.iterdir())


def test_check_folder(small, tmp_path):
    check_folder(tmp_path / "new" / "deep")
    assert not list((tmp_path / "new" / "deep").iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(LayersimError, match="it is a file"):
        check_folder(tmp_path / "file")
    with pytest.raises(LayersimError, match="cannot write a trace"):
        write_trace(small, tmp_path / "file" / "below", "run")


def test_a_trace_without_steps_is_refused(recorded, tmp_path):
    with pytest.raises(LayersimError, match="no labelled step"):
        write_trace(recorded, tmp_path, "run")
