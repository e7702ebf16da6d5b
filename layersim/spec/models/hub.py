"""Fetches a checkpoint's config files from the Hugging Face Hub. Neither weights nor code are downloaded."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from layersim.spec.errors import LayersimError, listing

PREFIX = "hf://"
"""It marks a name as a repository's, even if a folder here has the owner's name."""
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
CONFIG = "config.json"
TIMEOUT_S = 10
_WAY_OUT = "or pass the path of its config.json"


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    notes: tuple[str, ...]


@cache
def fetch_config(repository: str) -> Snapshot:
    """Uses the cache, the token and the offline mode of `huggingface_hub`.

    An error's message gives only the reason, so the caller must say which model it is about.
    """
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    from layersim.spec.models.huggingface.quantization import QUANTIZATION_FILES

    try:
        # A download retries for half a minute if the hub cannot be reached, whereas this fails at once.
        get_hf_file_metadata(hf_hub_url(repository, CONFIG), timeout=TIMEOUT_S)
        folder = Path(hf_hub_download(repository, CONFIG)).parent
        for name in QUANTIZATION_FILES:
            try:
                hf_hub_download(repository, name, revision=folder.name)
            except errors.LocalEntryNotFoundError as error:
                # A mirror may answer a plain 404, which the library takes for a failed connection.
                if _status(error.__cause__) != 404:
                    raise
            except errors.EntryNotFoundError:
                continue
        return Snapshot(folder, ())
    except errors.HFValidationError:
        raise LayersimError("it is not a valid name for a repository on the Hugging Face Hub") from None
    except Exception as error:  # the HTTP client's own errors have no common base with the hub's
        if not isinstance(cached := try_to_load_from_cache(repository, CONFIG), str):
            raise LayersimError(_reason(repository, error)) from None
    folder = Path(cached).parent
    unknown = [n for n in QUANTIZATION_FILES if try_to_load_from_cache(repository, n, revision=folder.name) is None]
    note = (
        f"{repository}'s config is from the cache, which does not say whether the checkpoint also has "
        f"{listing(unknown or QUANTIZATION_FILES)}; if it is quantised by such a file, give --dtype"
    )
    return Snapshot(folder, (note,) if unknown else ())


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _reason(repository: str, error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"it is gated on the Hugging Face Hub; ask for access at https://huggingface.co/{repository} and log in "
            f"with `hf auth login` or $HF_TOKEN, {_WAY_OUT}"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            "the Hugging Face Hub has no such repository; check the spelling, or if it is private, log in with "
            "`hf auth login` or $HF_TOKEN"
        )
    if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
        return f"that repository on the Hugging Face Hub has no {CONFIG}; name the model that it was made from"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"it is not in the Hugging Face cache; unset $HF_HUB_OFFLINE to fetch it, {_WAY_OUT}"
    if status := _status(error):
        return f"the Hugging Face Hub answered with HTTP {status}; check the spelling and your token, {_WAY_OUT}"
    if isinstance(error, OSError) and error.filename:
        return f"the Hugging Face cache cannot be written ({error.filename}: {error.strerror}); set $HF_HOME"
    return f"the Hugging Face Hub cannot be reached ({type(error).__name__}); check the network, {_WAY_OUT}"
