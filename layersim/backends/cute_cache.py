"""Keeps flashinfer's compiled delta rule kernels on disk.

flashinfer 0.6.14 holds them in memory only, so every process would compile them again. The machine code is the same
either way, and a failure here only costs that compile. Other versions are left alone: 0.7.8 has its own disk cache.
"""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from layersim.spec.io.folders import cache_folder, write_whole

SYMBOL = "kernel"


class DiskBacked(dict[Any, Any]):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def _symbol(self, key: Any) -> str:
        return SYMBOL + hashlib.sha256(repr(key).encode()).hexdigest()[:24]

    def get(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            import cutlass.cute

            path = self.folder / f"{self._symbol(key)}.o"
            if path.exists():
                with suppress(Exception):
                    super().__setitem__(key, cutlass.cute.runtime.load_module(str(path))[self._symbol(key)])
        return super().get(key, default)

    def __setitem__(self, key: Any, compiled: Any) -> None:
        super().__setitem__(key, compiled)
        with suppress(Exception):
            write_whole(self.folder / f"{self._symbol(key)}.o", compiled.dump_to_object(self._symbol(key)))


@cache
def install(flashinfer_version: str) -> None:
    if flashinfer_version != "0.6.14":
        return
    with suppress(ImportError):
        import cutlass
        from flashinfer.gdn_kernels.delta_rule_dsl import custom_compile_cache

        folder = cache_folder() / "compiled" / f"flashinfer-{flashinfer_version}-cutlass-{cutlass.__version__}"
        custom_compile_cache._in_mem_compile_cache = DiskBacked(folder)
