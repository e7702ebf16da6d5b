"""One file or folder for each library. A library is imported only when one of its backends is called."""

from functools import cache
from importlib import import_module

from layersim.backends import fused, plugins, versions
from layersim.backends.base import Backend, Library
from layersim.ops import OPS, find_op
from layersim.ops.fusion import JOIN, Chain
from layersim.spec.errors import unknown

__all__ = ["Backend", "backends_for", "find_backend", "find_in_family", "fused_backends", "written_for"]

# When no preset was asked for, a backend that cannot run is replaced by the first of these that can.
# Our own kernels come after PyTorch, which can run every op, so that they never replace another backend.
_MODULES = (
    *("vllm", "deep_gemm", "flashinfer", "mamba_ssm", "fla", "flash_qla", "flash_attn", "sgl_kernel", "sglang"),
    *("liger", "inductor", "pytorch", "transformers", "triton"),
)
LIBRARIES: tuple[Library, ...] = tuple(import_module(f"{__name__}.{module}").LIBRARY for module in _MODULES)
_OWN_CODE = "package.module:function"


def backends_for(op: str, with_plugins: bool = False) -> dict[str, Backend]:
    """An op's backends by name. An entry point cannot take a built-in backend's name."""
    built_in = {b.name: b for library in LIBRARIES for b in library.backends if b.op == op}
    if isinstance(chain := OPS.get(op), Chain):
        built_in = fused.backends_of(chain) | built_in
    return plugins.from_entry_points(op) | built_in if with_plugins else built_in


@cache
def fused_backends() -> list[Backend]:
    """The libraries' kernels that join several ops, such as those of `conv+gdn_inputs` and `norm_fp8`."""
    every = (backend for library in LIBRARIES for backend in library.backends)
    return [each for each in every if JOIN in each.op or (OPS[each.op].joins and each.name != "torch")]


def written_for(op: str, name: str) -> list[str]:
    """The variants of a fused op for which a library has a kernel of this name."""
    return [each.op for each in fused_backends() if each.name == name and OPS[each.op].answers_to(op)]


@cache
def find_backend(op: str, name: str, in_file: bool = False) -> Backend:
    """A file cannot name a user's function, so with `in_file` the error does not suggest one."""
    op, name = find_op(op).name, name.strip()
    if versions.is_pinned(name):
        return versions.pin(name, lambda plain: (find_backend(op, plain, in_file),))[0]
    if ":" in name:
        return plugins.from_target(op, name)
    if found := _offered(op, name):
        return found
    raise unknown(f"{op} backend", name, [*backends_for(op, with_plugins=True), *[_OWN_CODE] * (not in_file)])


def _offered(op: str, name: str) -> Backend | None:
    for with_plugins in (False, True):  # reading the entry points takes longer than an estimate
        known = backends_for(op, with_plugins)
        if found := known.get(name) or known.get(name.lower().replace("-", "_")):
            return found
    return None


@cache
def find_in_family(op: str, name: str, in_file: bool = False) -> tuple[Backend, ...]:
    """What `--backend OP=NAME` chooses: that backend of the op, and of each of the op's variants that has one.

    A variant takes other arguments, so a user's own kernel is only for the op that it names.
    """
    op, name = find_op(op).name, name.strip()
    if versions.is_pinned(name):
        return versions.pin(name, lambda plain: find_in_family(op, plain, in_file))
    key = name.lower().replace("-", "_")
    variants = [other.name for other in OPS.values() if op in (other.name, other.variant_of)] or written_for(op, key)
    kin = list(map(backends_for, variants))
    if found := tuple(known[key] for known in kin if key in known):
        return found
    if ":" in name or _offered(op, name):
        return (find_backend(op, name),)
    names = dict.fromkeys(each for known in (backends_for(op, with_plugins=True), *kin) for each in known)
    raise unknown(f"{op} backend", name, [*names, *[_OWN_CODE] * (not in_file)])
