"""Decoders through killed and frozen workers and hand-overs, on servers that it starts on loopback,
and then through the loss of whole hosts, in network namespaces. Every step is checked against the
oracle. Fails on any error that a caller sees."""

import argparse
import contextlib
import multiprocessing
import os
import random
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Self

import numpy as np
import ringfold

from tests.support import reference
from tests.support.hosts import Host, NoPrivilegeError, make_hosts
from tests.support.service import PROGRAM, Server, Started, free_ports, start, wait_for

MOST_TOKENS = 400
FLAGS = ["--backend=cpu", "--heartbeat-timeout=2", "--metrics-listen=127.0.0.1:0"]


def decode(client: ringfold.Client, index: int, steps: list[int], is_done: threading.Event) -> None:
    """Steps, forks and truncates one context, until it is told to stop."""
    rng, dtype = np.random.default_rng(index), list(reference.DTYPES)[index % 3]
    context = client.context(kv_heads=2, head_dim=8, dtype=dtype, page_tokens=1 + 5 * (index % 8))
    held = reference.normal(rng, (2, 0, 2, 8), dtype)
    while not is_done.wait(0.002 * len(steps)):
        if (fate := rng.random()) < 0.1 or held.shape[1] > MOST_TOKENS:
            held = held[:, : rng.integers(held.shape[1] // 2, held.shape[1] + 1)]
            if fate < 0.05:
                with context:
                    context = context.fork(held.shape[1])
            else:
                context.truncate(held.shape[1])
        q, k, v = reference.normal(rng, (3, int(rng.integers(1, 9)), 2, 8), dtype)
        held = np.concatenate([held, [k, v]], 1)
        out, lse = context.extend(q, k, v)
        tensors = {"q": q, "k": held[0], "v": held[1]}
        reference.attend(tensors, reference.Options(causal=True)).check(out, lse.T)
        steps[index] += 1
    context.drop()


class Decoders:
    """They run on a server until the block ends. That raises what any of them did."""

    def __init__(self, address: str, count: int) -> None:
        self.steps, self._is_done = [0] * count, threading.Event()
        self._client, self._pool = ringfold.Client(address), ThreadPoolExecutor(count)
        self._running = [
            self._pool.submit(decode, self._client, i, self.steps, self._is_done)
            for i in range(count)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_done.set()
        self._pool.shutdown()
        self._client.close()
        for decoder in self._running:
            decoder.result()

    def await_steps(self, pick: random.Random) -> None:
        """Until each has made some more, and then for a random moment."""
        before, running = self.steps.copy(), self._running
        wait_for(lambda: min(np.subtract(self.steps, before)) > 1 or any(map(Future.done, running)))
        for decoder in filter(Future.done, running):
            decoder.result()
        time.sleep(pick.random() * 0.05)


def await_no_pages(server: Server) -> None:
    wait_for(lambda: not any(x["context_bytes"] for x in server.status()["workers"]))


def soak(decoders: int, faults: int, hand_overs: int) -> int:
    """Gives the number of steps."""
    pick, ports = random.Random(0), free_ports(hand_overs + 1)
    with contextlib.ExitStack() as stack:

        def serve(index: int) -> Server:
            flags = [f"--listen=127.0.0.1:{ports[index]}", f"--workers={2 + index % 2}", *FLAGS]
            flags += [f"--hand-over-to=127.0.0.1:{port}" for port in ports[index + 1 :][:1]]
            return stack.enter_context(start(PROGRAM, "serve", *flags)).await_ready()

        server, share = serve(0), hand_overs + 1
        with Decoders(server.address, decoders) as load:
            for index in range(share):
                for _ in range(faults * index // share, faults * (index + 1) // share):
                    load.await_steps(pick)
                    status, fate = server.status(), pick.random()
                    for worker in pick.sample(status["workers"], 1 + (fate > 0.8)):
                        os.kill(worker["pid"], signal.SIGSTOP if fate < 0.1 else signal.SIGKILL)
                    server.await_epoch_after(status["epoch"])
                load.await_steps(pick)
                if index < hand_overs:
                    old, server = server, serve(index + 1)
                    old.process.terminate()
                    old.process.wait(60)
        await_no_pages(server)
    return sum(load.steps)


def lose_hosts(decoders: int, losses: int) -> int:
    """A group of three hosts and a spare. Every third loss is the coordinator's, with its worker.
    It leaves this thread in a namespace. Gives the number of steps."""
    pick, secret = random.Random(0), "RINGFOLD_JOIN_SECRET=" + os.urandom(16).hex()
    with make_hosts(4) as (leader, *hosts), contextlib.ExitStack() as stack:
        leader.enter()
        join = f"{leader.address}:7466"

        def boot(host: Host, *arguments: str) -> Started:
            return stack.enter_context(start(*host.prefix, secret, PROGRAM, *arguments))

        def lead() -> Server:
            group = "--workers=1", "--world-size=3", f"--join-listen={join}"
            return boot(leader, "serve", *group, *FLAGS).await_ready()

        def work(host: Host) -> tuple[Host, Started]:
            return host, boot(host, "worker", f"--join={join}", "--backend=cpu", "--threads=1")

        def stand_by(host: Host) -> tuple[Host, Started]:
            _, started = spare = work(host)
            wait_for(lambda: "the group is full" in started.log.read_text())
            return spare

        members, server = [work(host) for host in hosts[:2]], lead()
        spare = stand_by(hosts[2])
        with Decoders(server.address, decoders) as load:
            for loss in range(losses):
                load.await_steps(pick)
                if loss % 3 == 2:
                    server.process.kill()
                    server.process.wait()
                    server = lead()
                    continue
                epoch, (host, started) = server.status()["epoch"], members.pop(pick.randrange(2))
                host.plug(False)
                started.process.kill()
                server.await_epoch_after(epoch)
                host.plug(True)
                members.append(spare)
                spare = stand_by(host)
            load.await_steps(pick)
        await_no_pages(server)
    return sum(load.steps)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev soak-contexts", description=__doc__)
    for name, default in ("decoders", 32), ("faults", 200), ("hand-overs", 10), ("lost-hosts", 12):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    flags = parser.parse_args()
    if flags.decoders < 1 or min(flags.faults, flags.hand_overs, flags.lost_hosts) < 0:
        parser.error("it needs a decoder, and 0 or more faults, hand-overs and lost hosts")

    def report(events: str, run: Callable[..., int], *counts: int) -> None:
        begin = time.monotonic()
        # A process of its own, since gRPC's threads must start in the namespace.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            steps = process.submit(run, flags.decoders, *counts).result()
        print(
            f"{steps} steps through {events} in {time.monotonic() - begin:.0f} s. "
            "No result was wrong, and no caller saw an error."
        )

    if flags.faults or flags.hand_overs:
        events = f"{flags.faults} faults and {flags.hand_overs} hand-overs"
        report(events, soak, flags.faults, flags.hand_overs)
    try:
        if flags.lost_hosts:
            report(f"{flags.lost_hosts} lost hosts", lose_hosts, flags.lost_hosts)
    except NoPrivilegeError as error:
        print(f"No host was lost: {error}")


if __name__ == "__main__":
    main()
