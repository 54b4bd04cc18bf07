"""gRPC's channel, and the metadata of its calls."""

import functools
import ipaddress
import os
import re

import grpc

from ringfold import _options, _tls
from ringfold._errors import InvalidArgumentError

# As in proto/rpc.h, which the server's limits are chosen for.
_SETTINGS: dict[str, int | str] = {
    # A fixed window bounds what a stream can buffer.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 2 << 20,
    "grpc.http2.max_frame_size": 2 << 20,
    # Notice a server that vanished without closing its connection.
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,  # They would keep copies of what is sent.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.max_receive_message_length": -1,
    # Otherwise a new client inherits the failures of another to the same address.
    "grpc.use_local_subchannel_pool": 1,
}
# How long to try an address for which there is another way.
_HASTY = {"grpc.min_reconnect_backoff_ms": 3000}


def host(address: str) -> str:
    return address.rpartition(":")[0]


@functools.lru_cache(256)
def is_loopback(address: str) -> bool:
    name = host(address).strip("[]")
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def beside(server: str, address: str) -> str:
    """An address that the server gave, in which an empty host means the server's."""
    return address if host(address) else host(server) + address


def check_address(address: str) -> None:
    form = re.fullmatch(r"(\[\S+\]|[^\s:/]+):(\d{1,5})", address)
    if not form or not 0 < int(form[2]) < 2**16:
        raise _options.invalid("address", address, "HOST:PORT or dns:///HOST:PORT")


def arguments(
    address: str, tls: _tls.Tls | None, hasty: bool = False
) -> tuple[str, grpc.ChannelCredentials | None, list[tuple[str, int | str]]]:
    """A channel's target, credentials and settings. It connects whenever it needs to."""
    check_address(address)
    target = f"dns:///{address}"  # Or a host named "unix" would be taken for a scheme.
    settings = {**_SETTINGS, **_HASTY} if hasty else _SETTINGS
    name = {"grpc.ssl_target_name_override": tls.server_name} if tls and tls.server_name else {}
    return (
        target,
        None if tls is None else _tls.credentials(tls),
        list({**settings, **name}.items()),
    )


def metadata(token: str | None) -> tuple[tuple[str, str], ...]:
    """What every call carries. The token is by default RINGFOLD_TOKEN's, and "" is none."""
    token = os.environ.get("RINGFOLD_TOKEN", "") if token is None else token
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]*", token.strip()):
        raise InvalidArgumentError("the token must be a string of printable ASCII without spaces")
    return (("authorization", f"Bearer {token.strip()}"),) if token.strip() else ()
