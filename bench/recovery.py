"""How soon faults are reported and mended, with the default settings."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import ringfold
from safetensors.numpy import save_file

from bench.earlier import against_earlier
from bench.measure import table
from tests.support.hosts import NoPrivilegeError, make_hosts
from tests.support.service import (
    ANY_PORTS,
    PROGRAM,
    Server,
    Started,
    free_ports,
    serve,
    start,
    wait_for,
)

LONG = ["bench", "--tokens=1M", "--heads=1", "--head-dim=16", "--strategies=zigzag", "--retries=0"]
CPU = ["--threads=1", "--backend=cpu"]
SHORT = ["bench", "--tokens=64", "--strategies=zigzag", "--repeats=1", "--retries=0"]


def seconds_until(condition: Callable[[], object]) -> float:
    begin = time.perf_counter()
    wait_for(condition)
    return time.perf_counter() - begin


def succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0


def has_failed(call: Started) -> bool:
    return call.process.poll() is not None and "is unavailable: rank" in call.log.read_text()


def lose_worker(server: Server, fault: signal.Signals) -> tuple[float, float]:
    target, victim = f"--server={server.address}", server.worker_pids()[1]
    with start(PROGRAM, *LONG, target) as call:
        time.sleep(2)
        os.kill(victim, fault)
        reported = seconds_until(lambda: has_failed(call))
    return reported, seconds_until(lambda: succeeds(PROGRAM, *SHORT, target))


def long_backward(folder: Path) -> list[str]:
    tensors = dict.fromkeys(["q", "k", "v", "out", "dout"], np.zeros((1, 2**19, 1, 16), "float16"))
    save_file(tensors | {"lse": np.zeros((1, 1, 2**19), "float32")}, folder / "in")
    return ["backward", str(folder / "in"), "-o", os.devnull, "--strategy=zigzag"]


def abandon(server: Server, command: list[str], has_deadline: bool = False) -> tuple[float, float]:
    with start(
        PROGRAM, *command, f"--server={server.address}", *["--timeout=2"] * has_deadline
    ) as call:
        call.process.wait() if has_deadline else time.sleep(2)
        call.process.kill()
        return 0, seconds_until(lambda: not server.metrics()["ringfold_requests_running"])


def partition() -> tuple[float, float]:
    secret = "RINGFOLD_JOIN_SECRET=" + os.urandom(16).hex()
    with make_hosts(2) as (a, b):
        join, program = f"{a.address}:7466", [secret, str(PROGRAM)]
        on_a, target = [*a.prefix, *program], "--server=127.0.0.1:7465"
        with (
            start(*b.prefix, *program, "worker", "--threads=1", "--join", join),
            start(
                *on_a,
                "serve",
                "--workers=1",
                "--threads=1",
                "--world-size=2",
                "--join-listen",
                join,
            ) as server,
        ):
            server.await_ready()
            with start(*on_a, *LONG, target) as call:
                time.sleep(2)
                b.plug(False)
                reported = seconds_until(lambda: has_failed(call))
            b.plug(True)
            return reported, seconds_until(lambda: succeeds(*on_a, *SHORT, target))


def longest_step(
    server: Server, fault: Callable[[], object], is_over: Callable[[], object]
) -> float:
    """Of a decoder on 1,024 tokens, beside 1 GiB of other contexts."""
    x, longest = np.ones((2**14, 8, 128), np.float32), 0.0
    with ringfold.Client(server.address) as client:
        *others, context = (
            client.context(kv_heads=8, head_dim=128, dtype="float32") for _ in range(9)
        )
        for other in others:
            other.append(x, x)
        context.append(x[:1024], x[:1024])
        fault()
        while not is_over():
            begin = time.perf_counter()
            context.extend(x[:1], x[:1], x[:1])
            longest = max(longest, time.perf_counter() - begin)
        for other in *others, context:
            other.attend(x[:1])  # It raises if the context was lost.
            other.drop()
    return longest


def pause_of_kill() -> float:
    with serve(2, *CPU) as server:
        victim, recovered = server.worker_pids()[1], "ringfold_contexts_recovered_total"
        return longest_step(
            server, lambda: os.kill(victim, signal.SIGKILL), lambda: server.metrics()[recovered]
        )


def pause_of_hand_over() -> float:
    with serve(2, *CPU) as second, serve(2, *CPU, f"--hand-over-to={second.address}") as first:
        return longest_step(
            first, first.process.terminate, lambda: first.process.poll() is not None
        )


@contextlib.contextmanager
def two_supervisors(*flags: str) -> Iterator[Server]:
    """On loopback. They end apart, so each has copies of the other's pages."""
    secret = "env", "RINGFOLD_JOIN_SECRET=" + os.urandom(16).hex(), PROGRAM
    join = f"127.0.0.1:{free_ports(1)[0]}"
    group = "--workers=1", "--world-size=2", f"--join-listen={join}"
    with (
        start(*secret, "worker", f"--join={join}", *CPU),
        start(*secret, "serve", *group, *CPU, *ANY_PORTS, *flags) as started,
    ):
        yield started.await_ready()


def step_costs(servers: list[Server], tokens: int) -> tuple[float, float, float]:
    """A decode step's time on each of two servers in turns, and the median of the ratios."""
    x, q = np.ones((tokens, 8, 128), np.float32), np.ones((1, 32, 128), np.float32)

    def step(context: ringfold.Context) -> float:
        begin = time.perf_counter()
        context.extend(q, x[:1], x[:1])
        return time.perf_counter() - begin

    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(ringfold.Client(server.address)) for server in servers]
        contexts = [
            stack.enter_context(client.context(kv_heads=8, head_dim=128, dtype="float32"))
            for client in clients
        ]
        for context in contexts:
            context.append(x, x)
        turns = [[step(context) for context in contexts] for _ in range(101)]
    plain, kept = zip(*turns, strict=True)
    return median(plain), median(kept), median(b / a for a, b in turns)


def cost_of_copies(folder: Path) -> Iterator[list[str]]:
    ways: dict[str, Callable[[], tuple[Any, Any]]] = {
        "on another host": lambda: (two_supervisors("--no-copies"), two_supervisors()),
        "in a state folder": lambda: (serve(2, *CPU), serve(2, *CPU, f"--state-dir={folder}/s")),
    }
    for name, make in ways.items():
        with contextlib.ExitStack() as stack:
            servers = [stack.enter_context(server) for server in make()]
            for tokens in 1 << 12, 1 << 15, 1 << 17:
                *times, ratio = step_costs(servers, tokens)
                size = f"{tokens >> 10}K ({tokens >> 7} MiB)"
                yield [name, size, *(f"{x * 1e3:.2f} ms" for x in times), f"{ratio:.2f}"]


def recovery(folder: Path) -> None:
    """A fault during a long call on 2 workers; the median (and worst) of 3. Targets: a killed
    worker is reported in 3 s, and a frozen or cut-off one in 15 s; the group serves 10 s later; a
    call that is given up frees it in 1 s. With 1 GiB of contexts, a decoder pauses for under 2 s
    after a kill, and 0.5 s in a hand-over. Copies on another host slow a step by at most 15%,
    and on one host it is no slower than when pages did not outlive their workers."""

    def row(name: str, measure: Callable[[], tuple[float, float]]) -> list[str]:
        try:
            columns = zip(*(measure() for _ in range(3)), strict=True)
        except NoPrivilegeError as error:
            return [name, f"skipped: {error}", ""]
        return [name, *(f"{median(x):.2f} s ({max(x):.2f})" if any(x) else "" for x in columns)]

    with serve(2, *CPU) as server:
        faults: dict[str, Callable[[], tuple[float, float]]] = {
            "a worker is killed": lambda: lose_worker(server, signal.SIGKILL),
            "a worker is frozen": lambda: lose_worker(server, signal.SIGSTOP),
            "a host is cut off, and then plugged in": partition,
            "the client goes away": lambda: abandon(server, LONG),
            "the same, in a backward pass": lambda: abandon(server, long_backward(folder)),
            "the deadline passes": lambda: abandon(server, LONG, has_deadline=True),
        }
        header = ["fault", "the call fails after", "the group is free after a further"]
        table(header, (row(*fault) for fault in faults.items()))
    print()
    pauses = {"a worker is killed": pause_of_kill, "a hand-over": pause_of_hand_over}
    measured = ((name, [measure() for _ in range(3)]) for name, measure in pauses.items())
    table(
        ["event", "the longest step"],
        ([x, f"{median(y):.2f} s ({max(y):.2f})"] for x, y in measured),
    )
    print()
    table(["copies", "keys", "a step without", "with", "ratio"], cost_of_copies(folder))
    print()
    against_earlier()
