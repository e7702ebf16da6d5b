"""Stored times are keyed on a backend's `revision`, so an edit that changes its kernels must raise that.

The tests have names such as `gdn-fla`, and only those that `-k` selects are compiled and run.
"""

import pytest

from layersim.backends import LIBRARIES
from layersim.estimate import store
from layersim.measure.device import local_card
from layersim.measure.workers.pool import Pool, Task
from layersim.spec.cards import GIB
from layersim.spec.request.options import DEFAULT_TIMEOUT_S
from tests.stored_kernels import difference, launched_names, smallest_samples

pytestmark = pytest.mark.gpu
BACKENDS = {f"{backend.op}-{backend.name}": backend for library in LIBRARIES for backend in library.backends}


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """The selected backends' samples and launches. They run side by side, since nearly all the time is compiling."""
    card = local_card()
    shipped = store.read(card.key, tmp_path_factory.mktemp("empty"))
    samples = [sample for point in shipped.points for sample in point.samples]
    tasks = {}
    for name in (item.callspec.params["name"] for item in request.session.items if item.path == request.path):
        if stored := smallest_samples(BACKENDS[name], samples):
            tasks[Task(launched_names, (stored[0], card), 4 * GIB, name, BACKENDS[name].tunes_alone)] = name, stored
    with Pool(card.memory_bytes, DEFAULT_TIMEOUT_S) as pool:
        return {tasks[task][0]: (tasks[task][1], outcome) for task, outcome in pool.run(list(tasks))}


@pytest.mark.parametrize("name", BACKENDS)
def test_a_backend_launches_what_is_stored(name, outcomes):
    if name not in outcomes:
        pytest.skip("the shipped store has no samples of this version and revision on this card")
    stored, launched = outcomes[name]
    assert not isinstance(launched, Exception), launched
    if message := difference(stored, launched):
        pytest.fail(message, pytrace=False)
