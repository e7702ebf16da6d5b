"""Finding a model: by name among the shipped configs, in a file or folder, or on the Hugging Face Hub."""

import math
import os
import re
from functools import cache
from pathlib import Path

from layersim.spec.errors import LayersimError, unknown
from layersim.spec.io.counts import shown
from layersim.spec.io.fields import lower_case
from layersim.spec.io.files import read_json, read_yaml, shipped, validated
from layersim.spec.models import hub
from layersim.spec.models.config import ModelConfig
from layersim.spec.models.robot import VlaConfig

Config = ModelConfig | VlaConfig

_HUB_NAME = re.compile(r"(?:qwen/)?qwen3[._]?5[-_](?P<size>[0-9.]+b(?:-a[0-9]+b)?)(?:-base)?(?P<fp8>-fp8)?")
_MOE_SIZES = {"35b-a3b": "35b", "122b-a10b": "122b", "397b-a17b": "397b"}


def model_names() -> list[str]:
    """The shipped models: `tiny`, then those named for their size, smallest first, then the others."""

    def billions(name: str) -> tuple[float, str]:
        size = re.search(r"-([0-9.]+)b$", name)
        return float(size[1]) if size else 0.0 if name == "tiny" else math.inf, name

    return sorted((name[:-5] for name in os.listdir(shipped("model_configs")) if name.endswith(".yaml")), key=billions)


def load_model(model: str | os.PathLike[str] | Config, dtype_given: bool = False) -> Config:
    """Loads a model from a name, a YAML file, a Hugging Face `config.json` or its folder, or a hub repository.

    With `dtype_given` the caller chooses the dtype, so a checkpoint in a number format that is not modelled loads too.
    """
    if isinstance(model, Config):
        return model
    if not isinstance(model, str | os.PathLike):
        raise LayersimError(f"a model is a name, a path or a ModelConfig, not {shown(model)}")
    name, names = os.fspath(model).strip().lower(), model_names()
    if isinstance(model, str) and name in names:
        return _shipped_model(name)
    path = os.path.expanduser(model)
    # A downloaded checkpoint may have been edited, so a folder takes precedence over the same hub name.
    if os.path.exists(path):
        return _from_path(Path(path), dtype_given)
    if (robot := name.replace("gr00t", "groot")) in names:
        return _shipped_model(robot)
    if qwen := _HUB_NAME.fullmatch(name):
        name = f"qwen35-{_MOE_SIZES.get(qwen['size'], qwen['size'])}"
        if name in names:
            config = _shipped_model(name)
            return config.model_copy(update={"dtype": "fp8"}) if qwen["fp8"] else config
    if name.endswith((".yaml", ".yml", ".json")) or name.startswith((".", "/", "~")):
        raise LayersimError(f"{path}: no such file or folder")
    given = os.fspath(model).strip()
    if isinstance(model, str) and hub.REPOSITORY.fullmatch(given.removeprefix(hub.PREFIX)):
        return _from_hub(given, dtype_given)
    if "/" in given and "://" not in given:
        raise LayersimError(f"{path}: no such file or folder")
    error = unknown("model", os.fspath(model), names)
    raise LayersimError(
        f"{error}, or the path of a YAML file or a Hugging Face config.json, or a repository such as Qwen/Qwen3-8B"
    )


def _from_hub(given: str, dtype_given: bool) -> Config:
    """A name that starts with a folder here is a mistyped path, and must not find a stranger's model."""
    repository = given.removeprefix(hub.PREFIX)
    if repository == given and os.path.isdir(given.partition("/")[0]):
        raise LayersimError(
            f"{given}: no such file or folder; for the repository on the Hugging Face Hub, write {hub.PREFIX}{given}"
        )
    try:
        snapshot = hub.fetch_config(repository)
    except LayersimError as error:
        raise LayersimError(f"{given} is not a file or folder here, and {error}") from None
    config = _from_path(snapshot.folder, dtype_given)
    if dtype_given or not snapshot.notes:
        return config
    return config.model_copy(update={"notes": (*config.notes, *snapshot.notes)})


@cache
def _shipped_model(name: str) -> Config:
    return _from_path(shipped("model_configs") / f"{name}.yaml")


def _from_path(path: Path, dtype_given: bool = False) -> Config:
    if path.is_dir():
        if not os.path.exists(path / "config.json"):
            raise LayersimError(f"{path}: the folder holds no config.json")
        path /= "config.json"
    is_json = path.suffix.lower() == ".json"
    data = read_json(path) if is_json else read_yaml(path)
    keys = {lower_case(key) for key in data} if isinstance(data, dict) else set()
    if not keys & {"blocks", "pattern", "stages"} and (is_json or "model_type" in keys):
        folder = path.parent if path.stem.lower() == "config" else None
        # Imported late, as the shipped models need none of the families.
        from layersim.spec.models.huggingface import import_config

        return import_config(data, _default_name(path), str(path), folder, dtype_given)
    if keys and "name" not in keys:
        data = {"name": _default_name(path), **data}
    return validated(VlaConfig, data, str(path)) if "stages" in keys else validated(ModelConfig, data, str(path))


def _default_name(path: Path) -> str:
    """The file's name, or for a `config.json` the checkpoint's."""
    # Python spells a name that the locale cannot decode with surrogates, which are not text.
    path = Path(os.fsencode(os.path.abspath(path)).decode(errors="replace"))
    if path.stem.lower() != "config":
        return path.stem
    folder = path.parent
    # The hub's cache keeps a checkpoint in models--OWNER--NAME/snapshots/COMMIT.
    if folder.parent.name == "snapshots":
        return folder.parent.parent.name.rpartition("--")[2] or folder.name
    return folder.name or path.stem
