"""Connects an engine's ranks to rank 0, which is all that it needs the process group for."""

import contextlib
import fcntl
import hmac
import os
import secrets
import socket
import struct
import time
from pathlib import Path
from typing import Any, NamedTuple

from ringfold import _ranks
from ringfold._errors import UnavailableError

_SECONDS, _SECONDS_FOR_EACH_TRY = 60, 5
_SIOCGIFADDR = 0x8915
# A rank's greeting: its rank, and the secret that only the group has.
_GREETING = struct.Struct("<I16s")


class Links(NamedTuple):
    sockets: list[int]
    """Rank 0 has one to each other rank, and those have one to rank 0."""
    on_one_host: bool
    """Whether all the ranks can reach one another on loopback."""
    neighbours: int
    """How many ranks share this one's processors, itself included."""


def _own_addresses() -> list[str]:
    addresses = []
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no IPv4 address.
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                addresses.append(socket.inet_ntoa(reply[20:24]))
    return [x for x in addresses if not x.startswith("127.")] + [socket.gethostname()]


def _listen(on_one_host: bool, world: int) -> socket.socket:
    if on_one_host or not socket.has_dualstack_ipv6():
        return socket.create_server(("127.0.0.1" if on_one_host else "", 0), backlog=world)
    return socket.create_server(("", 0), family=socket.AF_INET6, backlog=world, dualstack_ipv6=True)


def _receive(link: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size and (more := link.recv(size - len(received))):
        received += more
    return received.ljust(size, b"\0")


def _accept(listener: socket.socket, world: int, name: bytes, secret: bytes) -> list[socket.socket]:
    links: dict[int, socket.socket] = {}
    deadline = time.monotonic() + _SECONDS
    while len(links) < world - 1:
        if time.monotonic() > deadline:
            missing = sorted(set(range(1, world)) - set(links))
            raise UnavailableError(f"ranks {missing} did not reach rank 0 in {_SECONDS} s")
        listener.settimeout(1)
        with contextlib.suppress(OSError), listener.accept()[0] as link:
            link.settimeout(_SECONDS_FOR_EACH_TRY)
            link.sendall(name)
            rank, shown = _GREETING.unpack(_receive(link, _GREETING.size))
            if hmac.compare_digest(shown, secret):
                links[rank] = link.dup()
    return [links[rank] for rank in range(1, world)]


def _connect(rank: int, hosts: list[str], port: int, name: bytes, secret: bytes) -> socket.socket:
    for host in hosts:
        # An address of rank 0's, such as a container bridge's, may mean another host here. So the
        # secret goes only to a listener that knows the group's name.
        with (
            contextlib.suppress(OSError),
            socket.create_connection((host, port), _SECONDS_FOR_EACH_TRY) as link,
        ):
            link.settimeout(_SECONDS)
            if _receive(link, len(name)) == name:
                link.sendall(_GREETING.pack(rank, secret))
                return link.dup()
    raise UnavailableError(f"rank {rank} cannot reach rank 0 on port {port} of {', '.join(hosts)}")


def connect(group: Any, rank: int, world: int) -> Links:
    """Every rank calls it. Rank 0 listens only until the others have come."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    cores = boot, sorted(os.sched_getaffinity(0))
    places = _ranks.gather_objects(group, (cores, (boot, os.stat("/proc/self/ns/net").st_ino)))
    on_one_host = len({network for _, network in places}) == 1
    if rank == 0:
        with _listen(on_one_host, world) as listener:
            name, secret = secrets.token_bytes(16), secrets.token_bytes(16)
            hosts = ["127.0.0.1"] if on_one_host else _own_addresses()
            _ranks.gather_objects(group, (hosts, listener.getsockname()[1], name, secret))
            links = _accept(listener, world, name, secret)
    else:
        offers: list[Any] = _ranks.gather_objects(group, None)
        links = [_connect(rank, *offers[0])]
    for link in links:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    neighbours = sum(theirs == cores for theirs, _ in places)
    return Links([link.detach() for link in links], on_one_host, neighbours)
