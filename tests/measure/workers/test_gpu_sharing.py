import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from layersim.measure.workers import gpu_sharing
from layersim.measure.workers.gpu_sharing import GpuLock


def test_workers_prepare_together_but_are_timed_alone(tmp_path):
    def worker(_):
        spans = []
        with closing(GpuLock(tmp_path / "lock")) as lock:
            for kind, enter in (("prepare", lock.shared), ("time", lock.exclusive)) * 2:
                enter()
                start = time.monotonic()
                time.sleep(0.03)
                spans.append((kind, start, time.monotonic()))
        return spans

    with ThreadPoolExecutor(4) as pool:
        spans = [span for each in pool.map(worker, range(4)) for span in each]
    overlaps = {(a[0], b[0]) for a in spans for b in spans if a is not b and a[1] < b[2] and b[1] < a[2]}
    assert overlaps == {("prepare", "prepare")}


def test_the_gpu_is_looked_at_until_it_is_free_and_again_after_a_pause(monkeypatch):
    looks, now_s, watch = [True, False, True], [0.0], gpu_sharing.OtherProcesses()
    monkeypatch.setattr(gpu_sharing.gpu, "other_processes_busy", lambda: looks.pop(0))
    monkeypatch.setattr(gpu_sharing.time, "monotonic", lambda: now_s[0])

    def measure(after_s):
        now_s[0] += after_s
        with watch.measuring() as shared:
            now_s[0] += 60
            return shared, len(looks)

    assert [measure(pause_s) for pause_s in (0, 0.1, 0.1, 0.1, 5)] == [(True, 2), *[(False, 1)] * 3, (True, 0)]
