"""The way to torchrun's key-value store."""

import os
from datetime import timedelta

import torch.distributed as dist

from layersim.spec.errors import LayersimError
from layersim.spec.request.torchrun import Launch

CONNECT_S = 300.0


def connect(launch: Launch, may_host: bool = False) -> dist.Store:
    """torchrun's agent hosts the store, unless it says that rank 0 is to."""
    host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    hosts = may_host and launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        store = dist.TCPStore(host, int(port), None, hosts, timedelta(seconds=CONNECT_S), wait_for_workers=False)
    except (RuntimeError, ValueError) as error:
        raise LayersimError(f"rank {launch.rank} cannot reach torchrun at {host}:{port}: {error}") from None
    # The store outlives a restart of the ranks, and would still hold the failure that caused it.
    return dist.PrefixStore(f"layersim/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
