from layersim.measure.workers import gpu_sharing as turns


def test_the_gpu_is_looked_at_until_it_is_free_and_again_after_a_pause(monkeypatch):
    looks, now_s, watch = [True, False, True], [0.0], turns.OtherProcesses()
    monkeypatch.setattr(turns.gpu, "other_processes_busy", lambda: looks.pop(0))
    monkeypatch.setattr(turns.time, "monotonic", lambda: now_s[0])

    def measure(after_s):
        now_s[0] += after_s
        with watch.measuring() as shared:
            now_s[0] += 60
            return shared, len(looks)

    assert [measure(pause_s) for pause_s in (0, 0.1, 0.1, 0.1, 5)] == [(True, 2), *[(False, 1)] * 3, (True, 0)]
