"""Asks the Hugging Face hub and its cache for a model's files, and explains what goes wrong.

The hub's library is imported where it is used, because few of a server's processes need it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moeray.errors import StartupError

Headers = dict[str, tuple[str, list[int]]]  # each tensor's type and shape

_GIVE_TOKEN = "set HF_TOKEN to a token that may read it, or run 'hf auth login'"


class HubError(StartupError):
    """The hub did not deliver, which says nothing about the model."""


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    """The cache's folder for that revision, however few of its files it has."""
    from huggingface_hub import errors, snapshot_download

    with suppress(errors.HFValidationError, errors.LocalEntryNotFoundError):
        return Path(
            snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[])
        )
    return None


def cached_listing(name: str, commit: str) -> list[str] | None:
    """The names of a commit's files, or None. Only a newer huggingface_hub caches them."""
    with suppress(ImportError):
        from huggingface_hub import errors, get_cached_repo_tree

        with suppress(errors.CachedRepoTreeNotFoundError):
            return [file.path for file in get_cached_repo_tree(name, revision=commit)]
    return None


def download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Adds the files that match `patterns` to the cache, and returns their folder."""
    from huggingface_hub import list_repo_files, snapshot_download

    with _explained(name, revision):
        # By itself the download answers most failures with whatever part the cache has.
        list_repo_files(name, revision=revision)
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))


def fetch_headers(name: str, revision: str | None) -> Headers:
    """Fetches each tensor's type and shape, from the first bytes of each file alone."""
    from huggingface_hub import get_safetensors_metadata

    with _explained(name, revision):
        files = get_safetensors_metadata(name, revision=revision).files_metadata
    tensors = (entry for file in files.values() for entry in file.tensors.items())
    return {key: (tensor.dtype, tensor.shape) for key, tensor in tensors}


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    """Turns the hub's errors into messages that say what the user can do."""
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError:
        raise StartupError(f"{name!r} is neither a folder nor a model's name on the hub.") from None
    except (errors.NotASafetensorsRepoError, errors.SafetensorsParsingError):
        raise StartupError(f"{name!r} has no readable weights in safetensors files.") from None
    except Exception as error:  # the hub, its HTTP client and the disk share no narrower base
        wrapped = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        raise HubError(_explain(wrapped or error, name, revision)) from None


def _explain(error: BaseException, name: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    hub, reason = constants.ENDPOINT, str(error).strip().partition("\n")[0]
    if isinstance(error, errors.GatedRepoError):
        return f"{name!r} is a gated model. Ask for access at {hub}/{name}, then {_GIVE_TOKEN}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{name!r} is not a folder, and the hub shows no model of that name. Check its "
            f"spelling. If it is private, {_GIVE_TOKEN}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name!r} has no branch, tag or commit {revision!r} on the hub. Check --revision."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{name!r} has to be downloaded, but HF_HUB_OFFLINE is set."
    if isinstance(error, errors.HfHubHTTPError):
        if error.response.status_code in (401, 403):
            return f"The hub refused the token for {name!r}: {_GIVE_TOKEN}."
        return f"The hub failed to deliver {name!r} ({reason})."
    if isinstance(error, OSError) and error.errno:
        return (
            f"Cannot store {name!r} in {constants.HF_HUB_CACHE}: {error.strerror}. "
            "HF_HOME chooses another folder."
        )
    return f"{name!r} has to be downloaded, but the hub at {hub} cannot be reached ({reason})."
