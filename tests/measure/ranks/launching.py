"""Starts two ranks that talk over the loopback interface only."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
LIMIT_S = 240


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(*arguments, ranks=2, how=("-m",)):
    place = f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    command = [sys.executable, "-m", "torch.distributed.run", *place, *how, *map(str, arguments)]
    options = {"cwd": ROOT, "env": os.environ | LOOPBACK, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **options) as job:
        try:
            out, err = job.communicate(timeout=LIMIT_S)
        finally:
            job.terminate()  # killing torchrun would leave its ranks
    return subprocess.CompletedProcess(command, job.returncode, out, err)


def on_two_nodes(*arguments):
    """A rank on each, with the variables that torchrun would set, which saves starting it twice."""
    shared = os.environ | LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    command = [sys.executable, "-m", *map(str, arguments)]
    options = {"cwd": ROOT, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    jobs = [subprocess.Popen(command, env=shared | {"RANK": n, "GROUP_RANK": n}, **options) for n in "01"]
    try:
        outputs = [job.communicate(timeout=LIMIT_S) for job in jobs]
    finally:
        for job in jobs:
            job.kill()
    return [subprocess.CompletedProcess(command, j.returncode, *out) for j, out in zip(jobs, outputs, strict=True)]
