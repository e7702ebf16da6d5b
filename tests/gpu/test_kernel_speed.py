"""Our kernels against the libraries', by the shipped scenarios."""

import pytest

import layersim

pytestmark = pytest.mark.gpu


def by_case(scenario, folder, case):
    rows = layersim.sweep(scenario, out=folder, plot="none").rows
    assert [row.reason for row in rows if row.reason] == []
    cases = {}
    for row in rows:
        cases.setdefault(case(row), {})[row.backend] = row
    return cases


def test_the_producers_match_torch_compile_and_cost_a_third_of_an_eager_call(tmp_path):
    cases = by_case("fp8-producers", tmp_path, lambda row: (row.labels["producer"], row.labels["shape"]))
    assert len(cases) == 10
    assert [case for case, rows in cases.items() if 3 * rows["triton"].wall_ms > rows["torch"].wall_ms] == []
    assert [case for case, rows in cases.items() if rows["triton"].ms > rows["compile"].ms] == []


def test_the_glue_kernels_keep_up_with_a_copy_and_with_the_best_library(tmp_path):
    cases = by_case("glue-kernels", tmp_path, lambda row: row.settings["op"])
    assert [op for op, rows in cases.items() if rows["triton"].share_of_copy < 0.85] == []
    assert [op for op, rows in cases.items() if rows["triton"].ms > 1.03 * min(r.ms for r in rows.values())] == []
