import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# Two threads on shared cores spend their time waiting for each other. torch reads this when it is imported.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def own_store(tmp_path_factory):
    """Neither reads the developer's measurements nor adds to them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAYERSIM_STORE", str(tmp_path_factory.mktemp("store")))
        yield


@pytest.fixture(scope="session")
def shell():
    def run(*args, **environment):
        command = [sys.executable, "-m", "layersim", *map(str, args)]
        return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | environment)

    return run
