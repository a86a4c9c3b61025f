"""`Location`: a local `Path`, or a `Url` in a remote store. Every call to fsspec is in this module."""

import os
import posixpath
import re
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mastercopy.errors import Archived, CheckpointError, MastercopyError, url_scheme
from mastercopy.storage.bucket import driver_errors

T = TypeVar("T")
_S3 = "s3"
_PATIENT_ATTEMPTS = 20  # botocore waits up to 20 s before each
_OWN_ATTEMPTS = 10  # attempts after errors that fsspec's driver does not retry; the waits add up to 70 s
_BRIEF_ATTEMPTS = 3
_FIRST_WAIT_SECONDS = 0.25
# Wait this long, plus time for the size, for a server-side copy. Then copy through this process instead.
_COPY_SECONDS = 10.0
_COPY_BYTES_PER_SECOND = 5 << 20
_PARTS_AT_ONCE = 4  # 50 MiB parts transferred at once; they share a budget of 100 retries
_PASSWORD = re.compile(r"[^/]*:.*@", re.DOTALL)
_is_brief = ContextVar("is_brief", default=False)


class Listed(NamedTuple):
    size: int
    version: str  # the object's metadata, which changes if it is written again


@contextmanager
def briefly() -> Iterator[None]:
    """Make requests give up within seconds inside the block. Elsewhere they are retried for minutes."""
    token = _is_brief.set(True)
    try:
        yield
    finally:
        _is_brief.reset(token)


def as_location(path: str | os.PathLike[str], what: str = "the path") -> "Path | Url":
    """Parse `path` as a `Path` or a `Url`. Errors show only a URL's scheme, as the rest may hold a password."""
    scheme = url_scheme(path)
    if scheme is None:
        return Path(path)
    scheme = _S3 if scheme == "s3a" else scheme
    _, has_slashes, rest = os.fspath(path).strip().partition("://")
    host = rest.partition("/")[0]
    problem = f"{what} is a URL ({scheme}://...)"
    if not has_slashes:
        raise CheckpointError(f"{problem} that has lost a slash, as in a `Path`. Give it as a string, with both.")
    if scheme in ("file", "local"):  # treat as a plain path, so that symlinks and permissions are respected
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
    """Return the temporary name for writing a file before its rename, in stores that have real folders."""
    folder, base = posixpath.split(name)
    return posixpath.join(folder, f".{base}.partial")


@dataclass(frozen=True)
class Url:
    """A remote object or prefix. Failed requests raise `MastercopyError`, and never mark a checkpoint as damaged."""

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
        """Return the URL itself: unlike a path, a URL has only one spelling here."""
        return self

    def listing(self) -> dict[str, Listed]:
        """Return all objects under this prefix, by their relative names."""

        def find(store: Any, path: str) -> dict[str, Any]:
            # By default, fsspec's folder walk silently ignores errors.
            options = {} if store.async_impl else {"on_error": _raise_unless_missing}
            found = store.find(path, detail=True, **options)
            return {name[len(path) + 1 :]: info for name, info in found.items() if name.startswith(f"{path}/")}

        files = {name: info for name, info in self._call("list", find).items() if name[-1:] not in ("", "/")}
        return {name: Listed(info["size"] or 0, repr(info)) for name, info in files.items()}

    def read(self) -> bytes | None:
        """Return the bytes of a small object, or None if it does not exist."""

        def read(store: Any, path: str) -> bytes | None:
            with suppress(FileNotFoundError, NotADirectoryError):
                return store.cat_file(path)
            return None

        return self._call("read", read)

    def size(self) -> int | None:
        """Return the object's size in bytes, or None if it does not exist."""

        def size(store: Any, path: str) -> int | None:
            with suppress(FileNotFoundError, NotADirectoryError):
                return store.size(path) or 0
            return None

        return self._call("read", size)

    def read_range(self, start: int, stop: int) -> bytes | None:
        """Return a range of the object's bytes, fewer if the object is shorter, or None if it does not exist."""

        def read(store: Any, path: str) -> bytes | None:
            with suppress(FileNotFoundError, NotADirectoryError):
                data = store.cat_file(path, start=start, end=stop)
                if len(data) < stop - start and start + len(data) < store.size(path):
                    raise ConnectionError(f"the transfer ended after {len(data)} bytes")
                return data
            return None

        return self._call("read", read)

    def download(self, target: Path, size: int | None) -> bool:
        """Download the object, expected to have `size` bytes, to `target`. Return False if it does not exist."""

        def download(store: Any, path: str) -> bool:
            with suppress(FileNotFoundError):
                store.get_file(path, str(target))
                if (arrived := target.stat().st_size) != size and arrived != store.size(path):
                    raise ConnectionError(f"the transfer ended after {arrived} bytes")
                return True
            return False

        return self._call("download", download)

    def write(self, data: bytes) -> None:
        self._put(lambda store, path: store.pipe_file(path, data))

    def create(self, data: bytes) -> None:
        """Write an object unless it exists. S3 decides that atomically, by If-None-Match.

        If the store reports that it has no conditional writes, check for the object first and then write it.
        """

        def create(store: Any, path: str) -> None:
            _make_parent(store, path)
            try:
                store.pipe_file(path, data, mode="create")
            except Exception as error:
                if driver_errors.means_exists(error):
                    return
                if not driver_errors.means_not_offered(error):
                    raise
                if not store.exists(path):
                    store.pipe_file(path, data)

        self._call("write", create)

    def upload(self, source: Path) -> None:
        self._put(lambda store, path: store.put_file(str(source), path))

    def copy_from(self, source: "Url") -> None:
        """Copy `source`, in the same store, to this URL and wait until done. A server-side copy is tried first."""

        def copy(store: Any, path: str) -> None:
            origin = store._strip_protocol(source.text)
            size = store.size(origin)
            with suppress(FileNotFoundError):  # an old object of the same size would look like the finished copy
                store.rm_file(path)
            if not _copy_on_server(store, origin, path, size):
                with store.open(origin, "rb") as reader, store.open(path, "wb") as writer:
                    shutil.copyfileobj(reader, writer)
                if not _has_size(store, path, size):
                    raise ConnectionError(f"its copy from {source} is incomplete")

        self._put(copy)

    def delete(self) -> None:
        def delete(store: Any, path: str) -> None:
            with suppress(FileNotFoundError):
                store.rm_file(path)
            if not store.async_impl:
                with suppress(OSError):  # the folder is not empty
                    store.rmdir(posixpath.dirname(path))

        self._call("delete", delete)

    def _put(self, write: Callable[[Any, str], object]) -> None:
        """Write the object atomically. In stores with real folders, write to a temporary name and then rename."""

        def put(store: Any, path: str) -> None:
            _make_parent(store, path)
            if store.async_impl or not _can_rename(store):
                write(store, path)
                return
            write(store, aside(path))
            store.mv(aside(path), path)

        self._call("write", put)

    def _call(self, verb: str, request: Callable[[Any, str], T]) -> T:
        """Call `request` with fsspec's file system and path. Retry transient failures."""
        scheme, _, rest = self.text.partition("://")
        attempts = _BRIEF_ATTEMPTS if _is_brief.get() else _OWN_ATTEMPTS
        attempt = 1
        while True:
            try:
                store = _file_system(scheme, rest.partition("/")[0])
                store.invalidate_cache()  # other ranks and jobs write too
                return request(store, store._strip_protocol(self.text))
            except Exception as error:  # each driver has errors of its own
                if attempt == attempts or not driver_errors.may_pass(error):
                    raise self._error(verb, error) from None
            time.sleep(min(_FIRST_WAIT_SECONDS * 2 ** (attempt - 1), 20))
            attempt += 1

    def _error(self, verb: str, error: Exception) -> MastercopyError:
        scheme = self.text.partition("://")[0]
        cause = driver_errors.without_secrets(error)
        if isinstance(error, ImportError):
            remedy = "Install the 's3' extra." if scheme == _S3 else cause
            return MastercopyError(f"{scheme}:// needs a package that is not installed. {remedy}")
        problem = f"cannot {verb} {self}: {cause.rstrip('.') or type(error).__name__}"
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            problem += f" (rank {os.environ.get('RANK')} on {socket.gethostname()})"
        if driver_errors.means_archived(error):
            return Archived(f"{problem}. Restore it from its archive first.")
        settings = "AWS_ENDPOINT_URL and the credentials" if scheme == _S3 else "the credentials"
        return MastercopyError(f"{problem}. Check the URL, the network, {settings}.")


def _copy_on_server(store: Any, origin: str, path: str, size: int) -> bool:
    """Request a server-side copy, and return whether it completed. Poll, since Azure copies asynchronously."""
    try:
        store.cp_file(origin, path)
    except Exception as error:
        if driver_errors.means_not_offered(error):
            return False
        raise
    deadline = time.monotonic() + _COPY_SECONDS + size / _COPY_BYTES_PER_SECOND
    while not _has_size(store, path, size):
        if time.monotonic() > deadline:
            return False
        time.sleep(_FIRST_WAIT_SECONDS)
    return True


def _has_size(store: Any, path: str, size: int) -> bool:
    store.invalidate_cache()
    with suppress(FileNotFoundError):
        return store.size(path) == size
    return False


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
    """Return whether the driver overrides `mv`. fsspec's default copies and deletes, and treats names as globs."""
    import fsspec

    return type(store).mv is not fsspec.AbstractFileSystem.mv


def _make_parent(store: Any, path: str) -> None:
    """Create the parent folder, except in object stores (async drivers), where that could create a mistyped bucket."""
    if not store.async_impl:
        store.makedirs(posixpath.dirname(path), exist_ok=True)


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


Location = Path | Url
