"""Classifying the errors of fsspec's drivers. s3fs wraps S3 errors in an `OSError`, with the S3 code in its cause."""

import errno
import os
import re

_SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSWORD|KEY")
_LASTING = (ImportError, NotImplementedError, TypeError, ValueError, FileNotFoundError, PermissionError)
_LASTING_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EISDIR, errno.ENOTDIR, errno.EEXIST)
# Errors raised while reading a response body. botocore retries only until the headers arrive, so not these.
_BODY_ERRORS = {"IncompleteReadError", "ResponseStreamingError", "AioReadTimeoutError", "FlexibleChecksumError"}
_S3_NOT_OFFERED = ("NotImplemented", "501", "MethodNotAllowed", "405", "XNotImplemented", "UnsupportedOperation")
_S3_CONFLICT = ("ConditionalRequestConflict", "OperationAborted", "409")  # another write is still under way


def _s3_code(error: BaseException) -> str | None:
    response = getattr(error.__cause__ or error, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def may_pass(error: Exception) -> bool:
    """Return whether the error is transient, and the driver has not already retried the request."""
    if code := _s3_code(error):
        return code in _S3_CONFLICT
    kinds = type(error).__mro__
    if any(kind.__module__ == "botocore.exceptions" for kind in kinds):
        return any(kind.__name__ in _BODY_ERRORS for kind in kinds)
    return not (isinstance(error, _LASTING) or getattr(error, "errno", None) in _LASTING_ERRNOS)


def means_exists(error: Exception) -> bool:
    """Return whether a conditional write failed because the object already exists."""
    return isinstance(error, FileExistsError) or _s3_code(error) in ("PreconditionFailed", "412")


def means_not_offered(error: Exception) -> bool:
    """Return whether the error means an unsupported operation, such as a conditional write or server-side copy."""
    if code := _s3_code(error):
        names_the_header = code in ("InvalidArgument", "InvalidRequest") and "none-match" in str(error).lower()
        return code in _S3_NOT_OFFERED or names_the_header
    lacks_the_mode = isinstance(error, TypeError) and "'mode'" in str(error)
    lacks_the_call = getattr(error, "errno", None) in (errno.ENOSYS, errno.EOPNOTSUPP)
    return isinstance(error, NotImplementedError) or lacks_the_mode or lacks_the_call


def means_archived(error: Exception) -> bool:
    return _s3_code(error) == "InvalidObjectState"


def without_secrets(error: Exception) -> str:
    """Return the error's message, with URL passwords, URL queries and secret environment values removed."""
    text = re.sub(r"(?<=://)\S*@|(?<=\S)\?[^\s\"']+", "", " ".join(str(error).split()))
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value.strip()) >= 8:
            text = text.replace(value.strip(), f"${name}")
    return text
