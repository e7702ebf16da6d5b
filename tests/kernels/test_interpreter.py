import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def test_the_kernels_logic_holds_in_the_interpreter():
    """Triton reads TRITON_INTERPRET on import, and workers inherit the environment, so it is never set here."""
    here = Path(__file__).parent
    files = [*sorted(here.glob("*interpreted.py")), here / "fused_example.py"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=here.parents[1], env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
