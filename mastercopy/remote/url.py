"""`Url`: a place in a remote store, and every call that we make to fsspec."""

import os
import posixpath
import re
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mastercopy.errors import CheckpointError, MastercopyError, url_scheme

_S3 = "s3"
_PATIENT_ATTEMPTS = 20  # botocore waits up to 20 s before each
_BRIEF_ATTEMPTS = 3
_PARTS_AT_ONCE = 4  # of 50 MiB. Their retries share botocore's allowance of 100
_PASSWORD = re.compile(r"[^/]*:.*@", re.DOTALL)
_SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSWORD|KEY")
_is_brief = ContextVar("is_brief", default=False)


class Listed(NamedTuple):
    """An object in a listing."""

    size: int
    version: str  # all that the store says of it, which changes if it is written again


@contextmanager
def briefly() -> Iterator[None]:
    """Give up within seconds inside the block. Elsewhere a request outlasts an outage of minutes."""
    token = _is_brief.set(True)
    try:
        yield
    finally:
        _is_brief.reset(token)


def as_location(path: str | os.PathLike[str], what: str = "the path") -> "Path | Url":
    """Return a local path or a URL. An error shows only the URL's scheme, as the rest may hold a password."""
    scheme = url_scheme(path)
    if scheme is None:
        return Path(path)
    scheme = _S3 if scheme == "s3a" else scheme
    _, has_slashes, rest = os.fspath(path).strip().partition("://")
    host = rest.partition("/")[0]
    problem = f"{what} is a URL ({scheme}://...)"
    if not has_slashes:
        raise CheckpointError(f"{problem} that has lost a slash, as in a `Path`. Give it as a string, with both.")
    if scheme in ("file", "local"):  # its links and permissions count, as in any folder
        return Path(rest)
    if _PASSWORD.match(rest) or "?" in rest or ("@" in host and scheme in (_S3, "http", "https")):
        remedy = "Put them in the environment, such as AWS_SECRET_ACCESS_KEY, or in fsspec's configuration."
        raise CheckpointError(f"{problem} with credentials or a query, which would reach logs and manifests. {remedy}")
    if "::" in scheme + rest:
        raise CheckpointError(f"{problem} that chains file systems with ::. Give the last of them alone.")
    inside = posixpath.normpath(f"/{rest.removeprefix(host).lstrip('/')}").rstrip("/")
    if not (host or (inside and scheme != _S3)):
        raise CheckpointError(f"{problem} that names no bucket. Is a shell variable unset?")
    return Url(f"{scheme}://{host}{inside}")


def aside(name: str) -> str:
    """Return the name under which a file is written before it is renamed, in a store that has real folders."""
    folder, base = posixpath.split(name)
    return posixpath.join(folder, f".{base}.partial")


@dataclass(frozen=True)
class Url:
    """An object or a prefix. Any failure is a `MastercopyError`, and never counts as damage to a checkpoint."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.text.rpartition("/")[0]) if self.text.count("/") > 2 else self

    def resolve(self) -> "Url":
        """Return the URL itself. Unlike a `Path`, it has one spelling."""
        return self

    def listing(self) -> dict[str, Listed]:
        """Return all objects under this prefix, by their relative names."""
        with self._calling("list") as (store, path):
            # A walk through folders would pass over an error in silence.
            options = {} if store.async_impl else {"on_error": _raise_unless_missing}
            found = store.find(path, detail=True, **options)
        inside = {name[len(path) + 1 :]: info for name, info in found.items() if name.startswith(f"{path}/")}
        return {
            name: Listed(info["size"] or 0, repr(info)) for name, info in inside.items() if name[-1:] not in ("", "/")
        }

    def read(self) -> bytes | None:
        """Return a small object, or None if there is none."""
        with self._calling("read") as (store, path), suppress(FileNotFoundError, NotADirectoryError):
            return store.cat_file(path)
        return None

    def download(self, target: Path) -> bool:
        """Copy the object to a local file. Return False if there is none."""
        with self._calling("download") as (store, path), suppress(FileNotFoundError):
            store.get_file(path, str(target))
            return True
        return False

    def write(self, data: bytes) -> None:
        self._put(lambda store, path: store.pipe_file(path, data))

    def create(self, data: bytes) -> None:
        """Write an object unless it exists. S3 decides that atomically, by If-None-Match."""
        with self._calling("write") as (store, path):
            _make_parent(store, path)
            store.pipe_file(path, data, mode="create")

    def upload(self, source: Path) -> None:
        self._put(lambda store, path: store.put_file(str(source), path))

    def copy_from(self, source: "Url") -> None:
        """Copy another object of the same store here. The server does it, if it can."""

        def copy(store: Any, path: str) -> None:
            origin = store._strip_protocol(source.text)
            try:
                store.cp_file(origin, path)
            except NotImplementedError:
                with store.open(origin, "rb") as reader, store.open(path, "wb") as writer:
                    shutil.copyfileobj(reader, writer)

        self._put(copy)

    def delete(self) -> None:
        with self._calling("delete") as (store, path):
            with suppress(FileNotFoundError):
                store.rm_file(path)
            if not store.async_impl:
                with suppress(OSError):  # it is not empty
                    store.rmdir(posixpath.dirname(path))

    def _put(self, write: Callable[[Any, str], object]) -> None:
        """Write the object so that it appears whole or not at all, as an object store does by itself."""
        with self._calling("write") as (store, path):
            _make_parent(store, path)
            if store.async_impl or not _can_rename(store):
                write(store, path)
                return
            write(store, aside(path))
            store.mv(aside(path), path)

    @contextmanager
    def _calling(self, verb: str) -> Iterator[tuple[Any, str]]:
        """Yield fsspec's file system and the path in it. Each driver has errors of its own, so all are caught."""
        scheme, _, rest = self.text.partition("://")
        try:
            store = _file_system(scheme, rest.partition("/")[0])
            store.invalidate_cache()  # other ranks and jobs write too
            yield store, store._strip_protocol(self.text)
        except ImportError as error:
            remedy = "Install the 's3' extra." if scheme == _S3 else _without_secrets(error)
            raise MastercopyError(f"{scheme}:// needs a package that is not installed. {remedy}") from error
        except Exception as error:
            settings = "AWS_ENDPOINT_URL and the credentials" if scheme == _S3 else "the credentials"
            problem = f"cannot {verb} {self}: {_without_secrets(error).rstrip('.') or type(error).__name__}"
            if int(os.environ.get("WORLD_SIZE", "1")) > 1:
                problem += f" (rank {os.environ.get('RANK')} on {socket.gethostname()})"
            raise MastercopyError(f"{problem}. Check the URL, the network, {settings}.") from None


def _file_system(scheme: str, host: str) -> Any:
    import fsspec

    if scheme != _S3:
        return fsspec.url_to_fs(f"{scheme}://{host}/")[0]
    configured = fsspec.config.conf.get("s3", {})
    attempts = int(os.environ.get("AWS_MAX_ATTEMPTS", _PATIENT_ATTEMPTS))
    retries = {
        "mode": os.environ.get("AWS_RETRY_MODE", "standard"),
        "total_max_attempts": min(attempts, _BRIEF_ATTEMPTS) if _is_brief.get() else attempts,
    }
    client = {"retries": retries, "read_timeout": 10 if _is_brief.get() else 30, **configured.get("config_kwargs", {})}
    store = fsspec.filesystem("s3", **{"max_concurrency": _PARTS_AT_ONCE, **configured, "config_kwargs": client})
    store.retries = 2  # s3fs repeats all of botocore's attempts this often
    return store


def _can_rename(store: Any) -> bool:
    """Return whether a driver has an `mv` of its own. fsspec's copies and deletes, and takes names for patterns."""
    import fsspec

    return type(store).mv is not fsspec.AbstractFileSystem.mv


def _make_parent(store: Any, path: str) -> None:
    """Make a real folder. The drivers of object stores, which are asynchronous, would create a mistyped bucket."""
    if not store.async_impl:
        store.makedirs(posixpath.dirname(path), exist_ok=True)


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _without_secrets(error: Exception) -> str:
    """Return a driver's message without the password or query of a URL, or the value of a secret variable."""
    text = re.sub(r"(?<=://)\S*@|(?<=\S)\?[^\s\"']+", "", " ".join(str(error).split()))
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value.strip()) >= 8:
            text = text.replace(value.strip(), f"${name}")
    return text


Location = Path | Url
