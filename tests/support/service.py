"""Starts `ringfold serve` on loopback, for the tests, the demo and the benchmarks."""

import contextlib
import json
import os
import re
import select
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("RINGFOLD", ROOT / "out/bin/ringfold"))
STRATEGIES = ["ring", "zigzag", "ulysses", "hybrid", "allgather", "heads", "auto"]
ANY_PORTS = ["--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0"]


def run(*arguments: object, timeout: float = 300) -> subprocess.CompletedProcess[str]:
    command = [str(PROGRAM), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout)


def run_json(*arguments: object, timeout: float = 300) -> Any:
    done = run(*arguments, "--json", timeout=timeout)
    if done.returncode != 0:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def wait_for(condition: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s")
        time.sleep(0.02)


def free_ports(count: int) -> list[int]:
    """For programs that cannot be told to pick their own."""
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def http_get(url: str) -> str:
    """Without any proxy that the environment names."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=30) as reply:
        return str(reply.read().decode())


def is_gone(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[0] == "Z"
    except OSError:
        return True


def peak_resident_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


@dataclass
class Server:
    process: subprocess.Popen[str]
    address: str
    metrics_address: str
    log: Path

    def status(self) -> Any:
        return run_json("status", "--server", self.address)

    def await_epoch_after(self, epoch: int) -> None:
        wait_for(lambda: (now := self.status())["state"] == "ready" and now["epoch"] > epoch)

    def worker_pids(self) -> list[int]:
        return [worker["pid"] for worker in self.status()["workers"]]

    def get(self, path: str) -> str:
        return http_get(f"http://{self.metrics_address}{path}")

    def metrics(self) -> dict[str, float]:
        """By series, as in `name{label="value"}`."""
        lines = (line for line in self.get("/metrics").splitlines() if not line.startswith("#"))
        return {series: float(value) for series, value in (x.rsplit(" ", 1) for x in lines)}


@dataclass
class Started:
    process: subprocess.Popen[str]
    log: Path

    def await_ready(self) -> Server:
        assert self.process.stdout is not None
        has_line = select.select([self.process.stdout], [], [], 120)[0]
        line = self.process.stdout.readline() if has_line else ""
        if not (ready := re.fullmatch(r"ready grpc=(\S+) metrics=(\S+)\n", line)):
            raise RuntimeError(f"the server did not start:\n{self.log.read_text()}")
        return Server(self.process, ready[1], ready[2], self.log)


@contextlib.contextmanager
def start(*command: object) -> Iterator[Started]:
    """Runs a command in the background until the block ends."""
    arguments = list(map(str, command))
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            yield Started(process, Path(log.name))
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            process.terminate()  # It would otherwise wait for contexts that a test has left.
            try:
                process.wait(40)
            finally:
                process.kill()


@contextlib.contextmanager
def serve(workers: int, *flags: str) -> Iterator[Server]:
    with start(PROGRAM, "serve", f"--workers={workers}", *flags, *ANY_PORTS) as started:
        yield started.await_ready()
