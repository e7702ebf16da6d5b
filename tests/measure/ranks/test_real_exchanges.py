"""Four real ranks, in one launch, compute the unsharded model and move the bytes that are priced."""

import json
from collections import Counter

import pytest

from tests.measure.ranks import exchanging
from tests.measure.ranks.launching import torchrun


def test_expert_ranks_and_context_parallelism_under_torchrun(tmp_path):
    # Forked ranks need not import PyTorch again.
    how = "--start-method=fork", "--run-path"
    job = torchrun(exchanging.__file__, tmp_path, ranks=exchanging.RANKS, how=how)
    assert job.returncode == 0, job.stderr
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(exchanging.RANKS)]
    for name, case in exchanging.CASES.items():
        for mode in case.modes:
            found, label = [rank[name][mode.name] for rank in ranks], f"{name}, {mode.name}"
            assert all(each["outputs"] < (1e-4 if case.dtype == "bf16" else 1e-2) for each in found), label
            assert mode.name == "prefill" or all(each["gradients"] < 2e-4 for each in found), label
            # What a rank sends back in an all-to-all depends on its load, so the ranks are summed.
            moved, priced = (sum((Counter(each[key]) for each in found), Counter()) for key in ("moved", "priced"))
            # Here, choices that share a rank share a row, and the price is that of the expected number of rows.
            by_chance = name == "one row for each rank"
            assert moved and moved == (pytest.approx(priced, rel=0.03) if by_chance else priced), label
