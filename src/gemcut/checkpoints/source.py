"""Where a checkpoint's files come from: a folder, or one commit of a Hugging Face repository."""

import os
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import validate_repo_id

from gemcut.errors import ArgumentError, CheckpointError

CONFIG = "config.json"


@dataclass(frozen=True)
class Source:
    folder: Path
    repository: str | None = None

    @classmethod
    def locate(cls, source: str | os.PathLike[str], revision: str | None = None) -> "Source":
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise ArgumentError(f"the model must be a folder or a Hugging Face model id, not {source!r:.80}")
        path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
        if os.path.isdir(path):  # noqa: PTH112 (pathlib's raises for a name that is too long)
            if revision is not None:
                raise ArgumentError(f"{path} is a folder and has no revisions; leave `revision` out")
            if not os.path.isfile(path / CONFIG):  # noqa: PTH113
                remedy = "name the folder that holds the model"
                if os.path.isfile(path / "adapter_config.json"):  # noqa: PTH113
                    remedy = "it is an adapter, so load its base model and call PeftModel.from_pretrained"
                raise CheckpointError(f"{path} has no {CONFIG}; {remedy}")
            return cls(path.resolve())
        if os.path.exists(path):  # noqa: PTH110
            raise CheckpointError(f"{path} is a file; name the folder that holds it and its {CONFIG}")
        if not isinstance(source, str) or not _is_repository_name(source):
            raise CheckpointError(f"there is no folder {path}; check the path")
        try:
            return cls(Path(hf_hub_download(source, CONFIG, revision=revision)).parent, source)
        except Exception as error:  # the hub's network errors share no base class across its releases
            raise CheckpointError(
                f"{source} is not a folder here, and {_explain(error, revision)}"
            ) from error

    @property
    def name(self) -> str:
        return self.repository or str(self.folder)

    @property
    def revision(self) -> str | None:
        """The hub's cache names a snapshot after its commit, so all files come from the same one."""
        return self.folder.name if self.repository else None

    def find(self, name: str) -> Path | None:
        """The file, downloaded if need be, or None if the checkpoint has none of that name."""
        path = self.folder / name
        if os.path.isfile(path):  # noqa: PTH113
            return path
        if self.repository is None:
            return None
        try:
            return Path(hf_hub_download(self.repository, name, revision=self.revision))
        except hub_errors.EntryNotFoundError:
            return None
        except Exception as error:
            raise CheckpointError(
                f"could not download {name} of {self.repository} ({_first_line(error)}); "
                "check the connection and the free disk space, and try again"
            ) from error


def _is_repository_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def _explain(error: Exception, revision: str | None) -> str:
    if isinstance(error, hub_errors.GatedRepoError):
        return "that model is gated; accept its terms on Hugging Face and run `hf auth login`"
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return f"that model has no revision {revision!r}; check its name"
    if isinstance(error, hub_errors.LocalEntryNotFoundError):
        return (
            "it is not in the Hugging Face cache and could not be fetched; check the name and the connection"
        )
    if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.EntryNotFoundError):
        return "Hugging Face has no such model; check the name, or run `hf auth login` if it is private"
    return f"Hugging Face did not deliver it ({_first_line(error)}); check the name and the connection"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
