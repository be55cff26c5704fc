"""Where a checkpoint's files come from: a folder, or one commit of a Hugging Face repository."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub import errors as hub_errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import validate_repo_id

from gemcut.errors import ArgumentError, CheckpointError

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")


@dataclass(frozen=True)
class Access:
    """How to reach the hub, in `from_pretrained`'s terms."""

    cache_dir: str | os.PathLike[str] | None = None
    token: str | bool | None = field(default=None, repr=False, compare=False)
    local_files_only: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise ArgumentError(f"`cache_dir` must be a path, not {self.cache_dir!r:.80}")
        if not isinstance(self.token, str | bool | None):
            raise ArgumentError(f"`token` must be a string, True or False, not {type(self.token).__name__}")

    def __reduce__(self) -> tuple:
        return Access, (self.cache_dir, None, self.local_files_only)  # a pickled model must not hold a secret

    def __deepcopy__(self, memo: dict) -> "Access":
        return self

    @property
    def options(self) -> dict[str, Any]:
        """As keyword arguments for huggingface_hub and transformers."""
        return dict(vars(self))


DEFAULT_ACCESS = Access()


@dataclass(frozen=True)
class Source:
    folder: Path
    repository: str | None = None
    offline: str | None = None  # why the hub cannot be asked, in which case its cache is all there is
    subfolder: str = ""  # of the repository, which `folder` then ends with
    access: Access = DEFAULT_ACCESS

    @classmethod
    def locate(
        cls,
        source: str | os.PathLike[str],
        revision: str | None = None,
        subfolder: str = "",
        access: Access = DEFAULT_ACCESS,
    ) -> "Source":
        """The folder has a model's config, or an adapter's."""
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise ArgumentError(f"the model must be a folder or a Hugging Face model id, not {source!r:.80}")
        subfolder = _checked_subfolder(subfolder)
        path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
        if os.path.isdir(path):  # noqa: PTH112 (pathlib's raises for a name that is too long)
            if revision is not None:
                raise ArgumentError(f"{path} is a folder and has no revisions; leave `revision` out")
            path /= subfolder
            if not any(map(cls(path).find, (CONFIG, ADAPTER_CONFIG))):
                raise CheckpointError(f"{path} has no {CONFIG}; name the folder that holds the model")
            return cls(path.resolve(), access=access)
        if os.path.exists(path):  # noqa: PTH110
            raise CheckpointError(f"{path} is a file; name the folder that holds it and its {CONFIG}")
        if not isinstance(source, str) or not _is_repository_name(source):
            raise CheckpointError(f"there is no folder {path}; check the path")
        try:
            return cls._on_the_hub(source, revision, subfolder, access)
        except Exception as error:  # the hub's network errors share no base class across its releases
            raise CheckpointError(
                f"{source} is not a folder here, and {_explain(error, revision, access)}"
            ) from error

    @classmethod
    def _on_the_hub(cls, repository: str, revision: str | None, subfolder: str, access: Access) -> "Source":
        config, adapter_config = (_within(subfolder, name) for name in (CONFIG, ADAPTER_CONFIG))
        cache = None if access.cache_dir is None else Path(access.cache_dir).expanduser()
        for name in (config, adapter_config):
            cached = try_to_load_from_cache(repository, name, cache, revision)
            # One request, never repeated. A download of a file that is not cached retries for a long time.
            if isinstance(cached, str) and (fault := _why_unreachable(repository, name, revision, access)):
                return cls(Path(cached).parent, repository, fault, subfolder, access)
        try:
            file = hf_hub_download(repository, config, revision=revision, **access.options)
        except Exception as error:
            if not _is_absence(error):
                raise
            file = hf_hub_download(repository, adapter_config, revision=revision, **access.options)
        return cls(Path(file).parent, repository, None, subfolder, access)

    @property
    def name(self) -> str:
        return self.repository or str(self.folder)

    @property
    def revision(self) -> str | None:
        """The hub's cache names a snapshot after its commit, so all files come from the same one."""
        return self._snapshot.name if self.repository else None

    @property
    def _snapshot(self) -> Path:
        return (self.folder / CONFIG).parents[len(PurePosixPath(self.subfolder).parts)]

    def find(self, name: str) -> Path | None:
        """The file, downloaded if need be, or None if there is none. When offline, see `cannot_tell`."""
        path = self.folder / name
        if os.path.isfile(path):  # noqa: PTH113
            return path
        if self.repository is None or self.offline or self._is_known_absent(name):
            return None
        try:
            return Path(
                hf_hub_download(
                    self.repository,
                    _within(self.subfolder, name),
                    revision=self.revision,
                    **self.access.options,
                )
            )
        except Exception as error:
            if _is_absence(error):
                return None
            raise CheckpointError(
                f"could not download {name} of {self.repository} ({_first_line(error.__cause__ or error)}); "
                "check the connection and the free disk space, and try again"
            ) from error

    def cannot_tell(self, name: str) -> bool:
        """Whether the cache lacks a file that the repository may have, and the hub cannot be asked."""
        return bool(self.offline) and self.find(name) is None and not self._is_known_absent(name)

    def has(self, name: str) -> bool:
        """As `find`, but nothing is downloaded."""
        return name in self.sizes() if self.repository else self.find(name) is not None

    def sizes(self) -> dict[str, int]:
        """The bytes of every file, by its path within the folder. When offline, of those in the cache."""
        if self.repository is None or self.offline:
            sizes: dict[str, int] = {}
            for parent, folders, names in os.walk(self.folder):
                folders[:] = [name for name in folders if not name.startswith(".")]
                files = filter(Path.is_file, (Path(parent, name) for name in names))
                sizes |= {file.relative_to(self.folder).as_posix(): file.stat().st_size for file in files}
            return sizes
        try:
            entries: Any = HfApi(token=self.access.token).list_repo_tree(
                self.repository, self.subfolder or None, recursive=True, revision=self.revision
            )
            return {
                PurePosixPath(entry.path).relative_to(self.subfolder).as_posix(): entry.size
                for entry in entries
                if isinstance(entry, RepoFile)
            }
        except Exception as error:
            raise CheckpointError(
                f"could not list the files of {self.repository} ({_first_line(error)}); "
                "check the connection, and try again"
            ) from error

    def not_cached(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"the Hugging Face cache lacks {self.repository}'s {what}, and the hub cannot be asked "
            f"({self.offline}); try again when it can"
        )

    def _is_known_absent(self, name: str) -> bool:
        assert self.repository is not None
        cached = try_to_load_from_cache(
            self.repository, _within(self.subfolder, name), self._snapshot.parents[2], self.revision
        )
        return cached is not None and not isinstance(cached, str)


def _checked_subfolder(subfolder: str) -> str:
    path = PurePosixPath(subfolder) if isinstance(subfolder, str | os.PathLike) else None
    if path is None or path.is_absolute() or ".." in path.parts:
        raise ArgumentError(f"`subfolder` must be a path inside the model's folder, not {subfolder!r:.80}")
    return "/".join(path.parts)


def _within(subfolder: str, name: str) -> str:
    return f"{subfolder}/{name}" if subfolder else name


def _why_unreachable(repository: str, name: str, revision: str | None, access: Access) -> str | None:
    if access.local_files_only:
        return "`local_files_only` is set"
    try:
        get_hf_file_metadata(hf_hub_url(repository, name, revision=revision), token=access.token)
    except Exception as error:
        if not _is_absence(error) and not isinstance(error, hub_errors.RevisionNotFoundError):
            return _first_line(error) or type(error).__name__
    return None


def _is_absence(error: Exception) -> bool:
    """Whether the server said 404 of the file itself. A mirror may do so without the hub's error code."""
    if isinstance(error, hub_errors.LocalEntryNotFoundError):  # any failure, even an outage
        return isinstance(error.__cause__, Exception) and _is_absence(error.__cause__)
    if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.RevisionNotFoundError):
        return False
    return isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code == 404


def _is_repository_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def _explain(error: Exception, revision: str | None, access: Access) -> str:
    if access.local_files_only:
        return "it is not in the Hugging Face cache; check the name, or leave out `local_files_only`"
    if isinstance(error, hub_errors.GatedRepoError):
        return "that model is gated; accept its terms on Hugging Face and run `hf auth login`"
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return f"that model has no revision {revision!r}; check its name"
    if _is_absence(error):
        return f"Hugging Face has no {CONFIG} under that name; check the name"
    if isinstance(error, hub_errors.LocalEntryNotFoundError):
        return (
            "it is not in the Hugging Face cache and could not be fetched; check the name and the connection"
        )
    if isinstance(error, hub_errors.RepositoryNotFoundError):
        return "Hugging Face has no such model; check the name, or run `hf auth login` if it is private"
    return f"Hugging Face did not deliver it ({_first_line(error)}); check the name and the connection"


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
