import time
from concurrent.futures import ThreadPoolExecutor

from layersim.measure.workers.gpu_sharing import Turns


def test_workers_prepare_together_but_are_timed_alone(tmp_path):
    def worker(_):
        spans = []
        with Turns(tmp_path / "lock") as turns:
            for kind, enter in (("prepare", turns.share), ("time", turns.take)) * 2:
                enter()
                start = time.monotonic()
                time.sleep(0.03)
                spans.append((kind, start, time.monotonic()))
        return spans

    with ThreadPoolExecutor(4) as pool:
        spans = [span for each in pool.map(worker, range(4)) for span in each]
    overlaps = {(a[0], b[0]) for a in spans for b in spans if a is not b and a[1] < b[2] and b[1] < a[2]}
    assert overlaps == {("prepare", "prepare")}
