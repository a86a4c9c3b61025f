"""Refusing a URL where a path belongs. Taken as a path, `s3://bucket` would be a local folder named `s3:`."""

import os
import re

from mastercopy.errors import CheckpointError

_URL = re.compile(r"\s*([a-z][a-z0-9+._:-]*:)/(/?)", re.IGNORECASE)


def refuse_url(path: str | os.PathLike[str] | None, what: str = "the path") -> None:
    """Raise if `path` is a URL. The message shows only the scheme, as the rest may hold a password."""
    found = _URL.match(os.fspath(path or ""))
    # `Path` folds the two slashes into one, and a folder may really have such a name.
    if found and (found[2] or not os.path.isdir(found[1])):
        raise CheckpointError(
            f"{what} is a URL ({found[1]}//...), and only mounted file systems are supported. "
            "Give a local path, and copy the files to or from there."
        )
