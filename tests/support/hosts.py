"""Network namespaces on one switch, as hosts that reach nothing else."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


def _ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


@dataclass
class Host:
    name: str
    address: str

    @property
    def prefix(self) -> list[str]:
        """Put before a command. Namespaces share /dev/shm, which would get round the cable."""
        return ["ip", "netns", "exec", self.name, "env", "UCX_TLS=tcp,self"]

    def plug(self, is_in: bool) -> None:
        _ip("-n", self.name, "link", "set", "cable", "up" if is_in else "down")

    def enter(self) -> None:
        """Moves this thread there, with the threads and processes that it starts later."""
        with Path("/run/netns", self.name).open() as namespace:
            os.setns(namespace, os.CLONE_NEWNET)


class NoPrivilegeError(Exception):
    pass


@contextlib.contextmanager
def make_hosts(count: int) -> Iterator[list[Host]]:
    switch = f"ringfold-{os.getpid()}"
    hosts = [Host(f"{switch}-{i}", f"192.0.2.{i}") for i in range(1, count + 1)]
    with contextlib.ExitStack() as stack:
        try:
            for name in switch, *(host.name for host in hosts):
                _ip("netns", "add", name)
                stack.callback(_ip, "netns", "delete", name)
            _ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
            for index, host in enumerate(hosts):
                peer = "type", "veth", "peer", "name", "cable", "netns", host.name
                _ip("-n", switch, "link", "add", f"port{index}", "up", "master", "switch", *peer)
        except (OSError, subprocess.CalledProcessError) as error:
            why = getattr(error, "stderr", error)
            raise NoPrivilegeError(f"cannot make network namespaces: {why}") from error
        for host in hosts:
            _ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "cable")
            _ip("-n", host.name, "link", "set", "lo", "up")
            host.plug(True)
        yield hosts
