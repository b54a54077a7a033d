"""`BucketError`, and the one that stands for each of obstore's errors.

Only the known signs of an outage count as one. Any other error is a *refusal*, which waiting would
not mend. obstore gives the cause of most errors only in their text.
"""

import contextlib
import errno
import re
from collections.abc import Iterator

_PASSING_STATUSES = (408, 429)  # A timeout and throttling.
_LACKING_STATUSES = (405, 501)  # The server does not have the call.
_GATEWAY_STATUSES = (502, 504)  # The server behind a gateway may still act on the request.
# A share that is away, busy or full. A full one still serves hits, and has to be swept.
_PASSING_ERRNOS = (
    errno.EAGAIN,
    errno.EDQUOT,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.ENOSPC,
    errno.ENOTCONN,
    errno.ESTALE,
    errno.ETIMEDOUT,
)

_STATUS = re.compile(r"status code: (\d{3})|\(code: (\d{3})\)")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_NOT_DELETED = re.compile(r"DeleteObjects .*\(code: (\w{1,60})\)", re.DOTALL)
_PASSING_CODES = ("InternalError", "SlowDown", "ServiceUnavailable")
_NOT_SENT = re.compile(r"ConnectionRefused|Connection refused|dns error")
_NO_ANSWER = re.compile(r"HttpError \{\s*kind: (Connect|Request|Timeout|Interrupted|Decode)")
_MISTAKES = {
    "InvalidCertificate": (
        "the server's certificate is not trusted: name its authority's file in AWS_CA_BUNDLE or"
        " SSL_CERT_FILE"
    ),
    "InvalidContentType|AlertReceived": "no TLS connection could be made to the endpoint",
    "BadScheme": "the endpoint is plain HTTP, which the variable ending in ALLOW_HTTP forbids",
    "(?i)read[a-z ]* token file": "the token file in the provider's variables cannot be read",
    "ProxyAuthRequired": "the proxy wants credentials",
    "NotPartial": "the server lacks reads of a range, which kvtier needs",
    "(?i)received redirect|BareRedirect": "the bucket is in another region: set AWS_REGION",
}
# Unlike the rest of an error's text, the name of its variant cannot have come from the server.
_VARIANT = re.compile(r"Debug source:\s*\w+ \{\s*store: \"\w+\",\s*source: (\w+)")


class BucketError(OSError):
    """A failed request. The message is kvtier's own, as a server's reply can echo credentials."""

    def __init__(
        self, message: str, is_refusal: bool = False, is_answered: bool = True, status: int = 0
    ) -> None:
        """`is_refusal` says that waiting would not mend the error.

        Without `is_answered`, the server may still carry the request out. `status` is the HTTP
        status, if there was one.
        """
        super().__init__(message)
        self.is_refusal = is_refusal
        self.kind = "failed" if is_answered else "unanswered"  # For `RemoteError`.
        self.is_lacking = status in _LACKING_STATUSES  # The server does not have the call.


def refusal(message: str) -> BucketError:
    return BucketError(message, is_refusal=True)


@contextlib.contextmanager
def folder_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BucketError(str(error.strerror), error.errno not in _PASSING_ERRNOS) from None


@contextlib.contextmanager
def server_errors() -> Iterator[None]:
    """Replace any error of obstore's with a `BucketError`."""
    try:
        yield
    except Exception as error:
        problem = _explain(error)
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # obstore's class cannot be imported.
            raise
        problem = refusal("the endpoint in the provider's variables is not a URL")
    else:
        return
    # It is raised outside the handlers, so that no traceback shows the server's own message.
    raise problem


def _explain(error: Exception) -> BucketError:
    text = str(error)
    if status := _STATUS.search(text):
        return _for_status(int(status[1] or status[2]), text)
    if kept := _NOT_DELETED.search(text):
        message = f"the server refused to delete ({kept[1]})"
        return BucketError(message, is_refusal=kept[1] not in _PASSING_CODES)
    for sign, message in _MISTAKES.items():
        if re.search(sign, text):
            return refusal(message)
    if "timed out" in text.lower():
        return BucketError("the server did not answer in time", is_answered=False)
    if _NO_ANSWER.search(text):
        # A request cannot land later if no connection was ever made for it.
        return BucketError("the server did not answer", is_answered=bool(_NOT_SENT.search(text)))
    variant = _VARIANT.search(text)
    name = variant[1] if variant else type(error).__name__
    message = f"obstore reports an error that kvtier does not know ({name})"
    return BucketError(message, is_refusal=True, is_answered=False)


def _for_status(status: int, text: str) -> BucketError:
    message = f"the server answered {status}"
    if code := _CODE.search(text):
        message += f" ({code[1]})"
    is_passing = status in _PASSING_STATUSES or (status >= 500 and status not in _LACKING_STATUSES)
    return BucketError(message, not is_passing, status not in _GATEWAY_STATUSES, status)
