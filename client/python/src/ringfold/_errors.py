"""One exception for each kind of failure, whichever side notices it."""


class RingfoldError(Exception):
    """The base of the package's exceptions. `code` names the gRPC status."""

    code = "UNKNOWN"


class InvalidArgumentError(RingfoldError, ValueError):
    """A tensor or an option is wrong."""

    code = "INVALID_ARGUMENT"


class UnsupportedError(RingfoldError, NotImplementedError):
    """The request makes sense, but this client or server cannot do it."""

    code = "UNIMPLEMENTED"


class ResourceExhaustedError(RingfoldError):
    """The request does not fit in the workers' memory, or the queue is full."""

    code = "RESOURCE_EXHAUSTED"


class UnavailableError(RingfoldError, ConnectionError):
    """The server was out of reach or not ready, on every attempt."""

    code = "UNAVAILABLE"


class TlsError(RingfoldError):
    """The TLS handshake failed. Another attempt would fail too."""

    code = "UNAVAILABLE"


class UnauthenticatedError(RingfoldError):
    """The token is missing or wrong."""

    code = "UNAUTHENTICATED"


class PermissionDeniedError(RingfoldError):
    """A worker refused the ticket for direct shards."""

    code = "PERMISSION_DENIED"


class NotFoundError(RingfoldError):
    """The context or call is gone, or belongs to another token."""

    code = "NOT_FOUND"


class FailedPreconditionError(RingfoldError):
    """The context is on another replica, or shared memory or direct shards cannot be used."""

    code = "FAILED_PRECONDITION"


class DataLossError(RingfoldError):
    """The context was lost with a worker's host or GPU, or with its server."""

    code = "DATA_LOSS"


class AbortedError(RingfoldError):
    """The context's length is not the expected one. Nothing was changed."""

    code = "ABORTED"


class DeadlineExceededError(RingfoldError, TimeoutError):
    """The call's timeout passed."""

    code = "DEADLINE_EXCEEDED"


class CancelledError(RingfoldError):
    """The client was closed, before or during the call, or the call was cancelled by its id."""

    code = "CANCELLED"


class InternalError(RingfoldError):
    """The server failed, or its reply was malformed."""

    code = "INTERNAL"


_BY_CODE = {kind.code: kind for kind in RingfoldError.__subclasses__() if kind is not TlsError}


def bad_reply(fault: str) -> InternalError:
    return InternalError(f"the server's reply is wrong: {fault}")


def never_connected(error: BaseException) -> bool:
    """Whether a call failed for want of a connection. gRPC tells it only in words."""
    signs = "failed to connect", "errors resolving", "DNS resolution failed"
    return isinstance(error, UnavailableError) and any(sign in str(error) for sign in signs)


def from_status(code: str, message: str) -> RingfoldError:
    error = _BY_CODE.get(code, RingfoldError)(message)
    error.code = code
    return error
