import runpy
from itertools import count

import pytest

from layersim.backends import backends_for
from layersim.backends.fingerprint import fingerprint

ADAPTER = """
class LIBRARY:
    backend = staticmethod(lambda kernel: lambda run: run)

class Layout:
    @staticmethod
    def pad(x):
        return x + 7

def innermost(x):
    return x * 2

def helper(x):
    return innermost(x) - 1

def unrelated(x):
    return x / 5

@LIBRARY.backend("kernel_name")
def run(x):
    return Layout.pad(helper(x))
"""


@pytest.fixture
def edited(tmp_path):
    paths = (tmp_path / f"adapter{number}.py" for number in count())

    def of(source):
        path = next(paths)
        path.write_text(source)
        return fingerprint(runpy.run_path(str(path), run_name="layersim.backends.made_up")["run"])

    def changes(old, new):
        assert old in ADAPTER
        return of(ADAPTER.replace(old, new)) != of(ADAPTER)

    return changes


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x * 2", "(x*2)  # a comment"),
        ("def run(x):", "def run(x: int) -> int:"),
        ("def helper(x):", 'def helper(x):\n    """A docstring."""\n'),
        ("kernel_name", "another_name"),
        ("x / 5", "x / 6"),
    ],
)
def test_what_does_not_run_does_not_count(edited, old, new):
    assert not edited(old, new)


@pytest.mark.parametrize(
    ("old", "new"), [("helper(x))", "helper(-x))"), ("- 1", "- 2"), ("x * 2", "x * 3"), ("x + 7", "x + 8")]
)
def test_a_change_in_the_adapter_or_any_helper_counts(edited, old, new):
    assert edited(old, new)


def test_the_backends_of_an_op_differ():
    found = [fingerprint(backend.run) for backend in backends_for("norm").values()]
    assert len(set(found)) == len(found) >= 7
