"""Where a model's files lie: in a folder, or in a repository of the Hugging Face hub."""

from abc import ABC, abstractmethod
from pathlib import Path


class Files(ABC):
    name: str

    @abstractmethod
    def find(self, *names: str) -> Path | None:
        """One of these files, if there is any."""

    def require(self, *names: str) -> Path:
        if path := self.find(*names):
            return path
        raise FileNotFoundError(f"{self.name}: has no file {' or '.join(names)}")


class Folder(Files):
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path

    def find(self, *names: str) -> Path | None:
        return next((self._path / name for name in names if (self._path / name).is_file()), None)


class Repository(Files):
    """Downloads a file when it is first asked for. What the hub's cache knows needs no network."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._commit: str | None = None  # that of the first file, so that all are of one version

    def find(self, *names: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        # Each is a path, a mark that the file does not exist, or None if the cache cannot tell.
        known = {name: try_to_load_from_cache(self.name, name, revision=self._commit) for name in names}
        for name in sorted(names, key=lambda name: known[name] is None):
            found = known[name] or self._download(name)
            if isinstance(found, str):
                self._commit = Path(found).parents[name.count("/")].name
                return Path(found)
        return None

    def _download(self, name: str) -> str | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return hf_hub_download(self.name, name, revision=self._commit)
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            advice = "accept its terms on the hub, then run `hf auth login`"
            raise PermissionError(f"{self.name}: is a gated model: {advice}") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise FileNotFoundError(f"{self.name}: no such folder, and no such model on the hub") from None
        except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it has
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ConnectionError(f"{self.name}: cannot download {name} from the hub: {cause}") from None
