"""Where a model's files lie: in a folder, or in a repository of the Hugging Face hub."""

import contextlib
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path

from wootz.backends import shelter

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def require_content(path: Path) -> None:
    """Names the usual reasons for a file without its content. An unreadable one fails here, with its name."""
    if not path.is_file():  # opening a pipe would wait forever
        raise ValueError("is not a regular file")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError("is a Git LFS pointer, not the file itself: run `git lfs pull`")


def read_text(path: Path) -> str:
    """Reads UTF-8, with or without a byte-order mark, or the UTF-16 that PowerShell writes."""
    require_content(path)
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"is not valid {error.encoding.upper()}: {error.reason} at byte {error.start}") from None


class Files(ABC):
    name: str

    @abstractmethod
    def find(self, *names: str) -> Path | None:
        """Gives one of these files, if there is any."""

    def require(self, *names: str, hint: str = "") -> Path:
        if path := self.find(*names):
            return path
        raise FileNotFoundError(f"{self.name}: has no file {' or '.join(names)}{hint}")

    def optional(self, *names: str) -> Path | None:
        """Finds one of these files, which a model can do without."""
        return self.find(*names)


class Folder(Files):
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path

    def find(self, *names: str) -> Path | None:
        paths = [self._path / name for name in names]
        if found := next(filter(os.path.exists, paths), None):
            return found
        # Taking it for absent would run the model without its template or its end of text.
        if link := next(filter(os.path.islink, paths), None):
            raise FileNotFoundError(f"{link}: is a link to a file that does not exist")
        if not os.access(self._path, os.X_OK):
            raise PermissionError(f"{self.name}: permission denied")
        return None


class _HubFile(type(Path())):  # type: ignore[misc]  # Path itself takes subclasses only from Python 3.12 on
    """A file in the hub's cache. In an f-string, and so in an error, it goes by its name on the hub."""

    def __format__(self, spec: str) -> str:
        found = re.fullmatch(r".*/models--([^/]+)/snapshots/[^/]+(/.+)", str(self))
        return format(found[1].replace("--", "/") + found[2] if found else str(self), spec)


class Repository(Files):
    """Downloads a file when it is first asked for. What the hub's cache knows needs no network."""

    def __init__(self, name: str) -> None:
        shelter.import_module("huggingface_hub.file_download")  # a child forked in mid-import could never import it
        self.name = name
        self._snapshot: Path | None = None  # the cache's folder of the first file, so that all are of one commit
        self._is_offline: bool | None = None

    def find(self, *names: str) -> Path | None:
        return self._find(names, is_optional=False)

    def optional(self, *names: str) -> Path | None:
        return self._find(names, is_optional=True)

    def names(self) -> list[str]:
        """Asks the hub for the names of all files."""
        from huggingface_hub import list_repo_files

        with self._asking("list its files on"):
            return list_repo_files(self.name)

    def choose_cached(self, choose: Callable[[list[str]], str | None]) -> str | None:
        """Offers the names of each cached commit's files, the newest first, and keeps to the commit of a choice."""
        from huggingface_hub import constants

        snapshots = Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}").glob("snapshots/*")
        for snapshot in sorted(snapshots, key=os.path.getmtime, reverse=True):
            if name := choose(
                [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
            ):
                self._snapshot = snapshot
                return name
        return None

    def _find(self, names: tuple[str, ...], is_optional: bool) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        # Each is a path, a mark that the file does not exist, or None if the cache cannot tell.
        known = {name: try_to_load_from_cache(self.name, name, revision=self._commit) for name in names}
        for name in sorted(names, key=lambda name: known[name] is None):
            if known[name] is None and is_optional and self._runs_offline:
                break
            found = known[name] or self._download(name)
            if isinstance(found, str):
                self._snapshot = Path(found).parents[name.count("/")]
                return _HubFile(found)
        return None

    @property
    def _commit(self) -> str | None:
        return self._snapshot.name if self._snapshot else None

    @property
    def _runs_offline(self) -> bool:
        if self._is_offline is None:
            self._is_offline = self._finds_no_hub()
        return self._is_offline

    def _finds_no_hub(self) -> bool:
        """Tells whether the cache has to do. One that another program filled does not know what the hub lacks."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if not (self._snapshot and any(self._snapshot.glob("*.safetensors"))):
            return False
        try:  # once, where a download would try again for half a minute
            get_hf_file_metadata(hf_hub_url(self.name, "config.json", revision=self._commit), timeout=5)
        except Exception:  # of whichever HTTP library the hub's client has
            return True
        return False

    def _download(self, name: str) -> str | None:
        from huggingface_hub import errors, hf_hub_download

        with self._asking(f"download {name} from"):
            try:
                return hf_hub_download(self.name, name, revision=self._commit)
            except errors.RemoteEntryNotFoundError:
                pass
            except errors.LocalEntryNotFoundError as error:
                # A mirror may not say what it has not found. After a first file, it is not the repository.
                cause = error.__cause__
                status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
                if not (self._snapshot and status == HTTPStatus.NOT_FOUND):
                    raise
        return None

    @contextlib.contextmanager
    def _asking(self, action: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            advice = "accept its terms on the hub, then run `hf auth login`"
            raise PermissionError(f"{self.name}: is a gated model: {advice}") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise FileNotFoundError(f"{self.name}: no such folder, and no such model on the hub") from None
        except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it has
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ConnectionError(f"{self.name}: cannot {action} the hub: {cause}") from None
