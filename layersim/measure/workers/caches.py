"""Replaces the compile caches that are read-only or full, because a compiler would fail on them."""

import atexit
import errno
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from layersim.spec.errors import listing
from layersim.spec.io.folders import cache_folder

LEAST_FREE_BYTES = 2**28
"""With less free space, a cache would fill up in the middle of one model's kernels."""
_CHOOSING = threading.Lock()


def replacement_caches(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that move each such cache to a folder which lasts as long as this process. Warns once."""
    faults = [(name, folder, why) for name, folder in _folders(environment).items() if (why := _why_unusable(folder))]
    with _CHOOSING:  # a pool's workers start together, and must share what they compile
        return _moved(tuple(faults)) if faults else {}


def _folders(environment: Mapping[str, str]) -> dict[str, Path]:
    home, temporary = Path(os.path.expanduser("~")), Path(tempfile.gettempdir())
    defaults = {
        "TRITON_CACHE_DIR": home / ".triton" / "cache",
        "TILELANG_CACHE_DIR": home / ".tilelang" / "cache",
        "TVM_FFI_CACHE_DIR": home / ".cache" / "tvm-ffi",
        "FLASHINFER_WORKSPACE_BASE": home,
        "VLLM_CACHE_ROOT": Path(environment.get("XDG_CACHE_HOME") or home / ".cache") / "vllm",
        # By default these lie in the temporary folder, or under vLLM's.
        **dict.fromkeys(
            ("TORCHINDUCTOR_CACHE_DIR", "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", "DG_JIT_CACHE_DIR"), temporary
        ),
    }
    folders = {name: Path(environment.get(name) or default) for name, default in defaults.items()}
    folders["FLASHINFER_WORKSPACE_BASE"] /= ".cache/flashinfer"
    return folders | {"LAYERSIM_CACHE": cache_folder() / "compiled"}


def _why_unusable(folder: Path) -> str | None:
    """Makes no folder, since most of the libraries may not be installed."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    try:
        # A quota shows only when something is written.
        with tempfile.TemporaryFile(dir=nearest) as probe:
            probe.write(b"\0")
        return os.strerror(errno.ENOSPC) if shutil.disk_usage(nearest).free < LEAST_FREE_BYTES else None
    except OSError as error:
        return error.strerror or str(error)


@cache
def _moved(faults: tuple[tuple[str, Path, str], ...]) -> dict[str, str]:
    names, folders, reasons = (listing(dict.fromkeys(column), "and") for column in zip(*faults, strict=True))
    if _why_unusable(Path(tempfile.gettempdir())):
        moved, outcome = {}, "and the temporary folder has no room either, so compiling may fail"
    else:
        parent = tempfile.mkdtemp(prefix="layersim-caches-")
        atexit.register(shutil.rmtree, parent, ignore_errors=True)
        moved = {name: os.path.join(parent, name.lower()) for name, _, _ in faults}
        outcome = "so kernels are compiled again in every run"
    logging.getLogger("layersim").warning(f"warning: cannot write to {folders} ({reasons}), {outcome}; set {names}")
    return moved
