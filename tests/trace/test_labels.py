import json

import pytest

from layersim.trace.labels import op_label, parse_op_label, parse_step_label, step_label


def test_labels_are_readable():
    assert step_label("timed 1") == "layersim.step:timed 1"
    assert op_label("moe", "gated_norm") == "layersim:moe/gated_norm"


@pytest.mark.parametrize("name", ["gdn", "a/b", 'say "hi"\\', "50%2F", "línea\n", ""])
def test_any_name_comes_back_and_needs_no_json_escape(name):
    assert parse_step_label(step_label(name)) == name
    assert parse_op_label(op_label(name, name)) == (name, name)
    assert json.dumps(op_label(name, name)) == f'"{op_label(name, name)}"'


def test_other_labels_are_not_ours():
    for label in ("aten::mm", "ProfilerStep#1", "layersim::custom_op", step_label("a/b")):
        assert parse_op_label(label) is None
    assert parse_step_label(op_label("step", "x")) is None
