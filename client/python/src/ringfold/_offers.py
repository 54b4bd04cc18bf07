"""Which of a server's paths this process can use, as read from its status."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from ringfold import _channel
from ringfold._replies import Status


def own_host_id() -> str:
    """As in GetStatusResponse, or empty where there is no /proc."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return ""


def is_remote(host: str) -> bool:
    """Whether a host resolves, and to no address that means "this host" wherever it is used."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return False
    addresses = [ipaddress.ip_address(entry[4][0]) for entry in found]
    addresses = [getattr(address, "ipv4_mapped", None) or address for address in addresses]
    return not any(address.is_loopback or address.is_unspecified for address in addresses)


@dataclass(frozen=True)
class Offer:
    address: str
    """The server's, as it was called."""
    status: Status
    shares_kernel: bool
    shares_network: bool
    """Whether its loopback addresses and abstract sockets are also this process's."""

    @classmethod
    def of(cls, address: str, status: Status) -> "Offer":
        own, its = own_host_id(), status.host_id
        shares_kernel = bool(own) and own.partition("/")[0] == its.partition("/")[0]
        return cls(address, status, shares_kernel, shares_kernel and own == its)

    @property
    def socket(self) -> str:
        """The name of the lending socket, or empty if it must not be used."""
        return self._checked(self.status.lending.socket) if self.status.lending else ""

    @property
    def call_socket(self) -> str:
        """The same for calls. It must not take them round a proxy."""
        local = self.status.local_calls
        is_direct = local is not None and self.address.endswith(f":{local.port}")
        return self._checked(local.socket) if local and is_direct else ""

    def _checked(self, name: str) -> str:
        return name if self.shares_network and re.fullmatch("ringfold-[0-9a-f]{32}", name) else ""

    @property
    def folder(self) -> str:
        """For regions that are files, or empty. Mappings on two hosts would not be coherent."""
        return self.status.shared_memory if self.shares_kernel else ""

    def why_not_shared(self) -> str:
        """For an offer with neither a socket nor a folder."""
        if not self.status.host_id:
            return f"the server at {self.address} gives no host_id: it is too old for shared memory"
        if not self.status.lending and not self.status.shared_memory:
            return (
                f"shared memory is off at {self.address}: the server has --shared-memory off, or "
                "has workers that it did not start and no --shared-memory FOLDER"
            )
        if not self.shares_kernel:
            return f"shared memory needs the server's host, and {self.address} is on another"
        if not self.shares_network:
            return (
                f"the server at {self.address} is in another network namespace, so shared memory "
                "needs a --shared-memory FOLDER that both see"
            )
        return f"the server at {self.address} names a lending socket that is not Ringfold's"

    def may_dial(self, hosts: set[str]) -> bool:
        """Whether "auto" may connect to workers on these hosts."""
        return self.shares_network or all(map(is_remote, hosts))

    def has_shards(self) -> bool:
        addresses = [worker.shard_address for worker in self.status.workers]
        if not self.status.direct or not all(addresses):
            return False
        return self.may_dial({_channel.host(_channel.beside(self.address, x)) for x in addresses})
