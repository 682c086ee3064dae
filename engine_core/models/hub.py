"""Files from the Hugging Face hub. Its client takes 0.3 s to import, which only a download pays.

Other programs share the hub's cache, and each leaves only the files that it needed. So a file that
is not there counts as absent only if the cache says so: by its listing of the commit, or by the
mark that a failed request for that file leaves. The hub is asked about any other.
"""

import logging
import os
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from engine_core.models import hub_cache
from engine_core.proto.errors import ConfigError

logger = logging.getLogger(__name__)

HUB_TIMEOUT_S = 10
"""How long to wait for the hub when there are cached files to go on with."""

_WILDCARDS = frozenset("*?[")
_WHOLE_REPOSITORY = ".gitattributes"
"""Every repository has it, and only a download of the whole repository brings it."""

_OR_A_FILE = dict.fromkeys(("model", "tokenizer"), " or a GGUF file")

T = TypeVar("T")


def local_folder(kind: str, name: str) -> Path | None:
    """None for a name that may be a repository's."""
    path = os.path.expanduser(name)  # Path would raise on a malformed name
    if os.path.isdir(path):
        return Path(path).resolve()
    if os.path.exists(path) or name.startswith((".", "/", "~")):
        raise ConfigError(f"The {kind} {name!r} is not a folder{_OR_A_FILE.get(kind, '')}.")
    return None


def gather(
    kind: str,
    name: str,
    revision: str | None,
    collect: Callable[["Download"], T],
    cache_dir: str | None = None,
) -> T:
    """Runs `collect` on the local cache, and with the hub only if that raises ConfigError."""
    download = Download(kind, name, revision, cache_dir)
    download.cache_only = True
    try:
        return collect(download)
    except ConfigError:
        download.cache_only = False
        download.follow_revision()
        return collect(download)
    finally:
        download.cache_only = False


class Download:
    """Gets files of one commit of a repository."""

    def __init__(
        self, kind: str, name: str, revision: str | None, cache_dir: str | None = None
    ) -> None:
        self._kind, self.name, self._revision = kind, name, revision
        self._cache_dir = cache_dir and os.path.abspath(os.path.expanduser(cache_dir))
        self.cache_only = False
        self._failure: str | None = None  # once the hub has failed, it is not asked again
        self._folder = hub_cache.find_snapshot(name, revision, self._cache_dir)

    def __call__(self, patterns: Sequence[str], optional: Sequence[str] = ()) -> Path:
        """Gets the repository's files that match, and gives their folder. If neither the cache
        nor the hub can say whether there is an `optional` one, there is taken to be none."""
        wanted = [*patterns, *optional]
        if self._folder and not self._lacking(self._folder, wanted, wanted):
            return self._folder
        if self.cache_only:
            raise ConfigError(self.refusal())
        if self._failure is None:
            try:
                return self._ask_hub(wanted)
            except Exception as error:  # the client's transports raise types of their own
                self._failure = self._explain(error)
        refusal = self.refusal()
        if self._folder is None:
            raise ConfigError(refusal)
        whole = (self._folder / _WHOLE_REPOSITORY).exists()
        named = [] if whole else [each for each in patterns if "*" not in each]
        if lacking := self._lacking(self._folder, wanted, named):
            raise ConfigError(
                f"{refusal} The cache has only a part of it, without {', '.join(lacking[:3])}. "
                f"Start once with the hub in reach. If you know that no file is missing, give "
                f"the folder {self._folder} as the {self._kind}."
            )
        return self._folder

    def refusal(self) -> str:
        """Why a file that the cache lacks cannot be had."""
        if self.cache_only:
            return f"The {self._kind} {self.name!r} is not all in the cache."
        return f"Cannot open the {self._kind} {self.name!r}: {self._failure}."

    def has(self, names: Sequence[str]) -> bool:
        folder = self._folder
        return folder is not None and all((folder / name).is_file() for name in names)

    def listing(self) -> tuple[dict[str, int], bool]:
        """The size of each file, and whether those are all of the repository's. If neither the
        cache nor the hub has a listing, they are the files in the cache."""
        folder = self._folder
        if folder and (sizes := hub_cache.read_listing(self.name, folder)) is not None:
            return sizes, True
        if not self.cache_only and self._failure is None:
            from huggingface_hub import RepoFile, list_repo_tree

            revision = folder.name if folder else self._revision
            try:
                asked = list_repo_tree(self.name, revision=revision, recursive=True)
                return {each.path: each.size for each in asked if isinstance(each, RepoFile)}, True
            except Exception as error:  # the client's transports raise types of their own
                self._failure = self._explain(error)
        if not folder:
            return {}, False
        paths = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}, False

    def read(self, name: str, offset: int, size: int) -> bytes | None:
        """Some bytes of a file, which are not cached. None if the hub does not give them."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        if self._failure is not None:
            return None
        revision = self._folder.name if self._folder else self._revision
        try:
            with get_session().stream(
                "GET",
                hf_hub_url(self.name, name, revision=revision),
                headers=build_hf_headers() | {"Range": f"bytes={offset}-{offset + size - 1}"},
                follow_redirects=True,
                timeout=HUB_TIMEOUT_S,
            ) as response:
                if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                    return None
                return response.read()
        except Exception as error:  # the download meets it again, and explains it
            logger.debug("Cannot get a part of %s: %s", name, error)
            return None

    def follow_revision(self) -> None:
        """Lets go of the cached commit if the hub has a newer one."""
        from huggingface_hub import model_info

        if self._folder is None:
            return
        try:
            newest = model_info(self.name, revision=self._revision, timeout=HUB_TIMEOUT_S).sha
        except Exception as error:  # the client's transports raise types of their own
            self._failure = self._explain(error)
        else:
            self._folder = self._folder if newest == self._folder.name else None

    def _lacking(self, folder: Path, patterns: Sequence[str], doubted: Sequence[str]) -> list[str]:
        """The listed files that match `patterns` and are not in the folder. If no listing is
        cached, those of `doubted` that are neither there nor marked as absent."""
        if (listed := hub_cache.read_listing(self.name, folder)) is None:
            return [name for name in doubted if not hub_cache.knows(folder, name)]
        wild = [each for each in patterns if not _WILDCARDS.isdisjoint(each)]  # compiling is slow
        matching = (p for p in listed if p in patterns or any(fnmatchcase(p, w) for w in wild))
        return [path for path in matching if not (folder / path).is_file()]

    def _ask_hub(self, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        revision = self._folder.name if self._folder else self._revision
        folder = snapshot_download(
            self.name, revision=revision, cache_dir=self._cache_dir, allow_patterns=patterns
        )
        self._folder = Path(folder)
        return self._folder

    def _explain(self, error: Exception) -> str:
        from huggingface_hub import errors

        match error:
            case errors.GatedRepoError():
                return "it is gated. Ask for access on its page, then run `hf auth login`"
            case errors.RevisionNotFoundError():
                return f"it has no revision {self._revision!r}"
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                return (
                    f"there is no such folder, and no such {self._kind} that you may see on the hub"
                )
        return f"it is not a folder or all in the cache, and the hub failed: {error}".rstrip(".")
