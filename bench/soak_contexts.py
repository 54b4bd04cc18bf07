"""Decoders through killed and frozen workers and hand-overs, on servers that it starts on loopback.
Every step is checked against the oracle. Fails on any error that a caller sees."""

import argparse
import contextlib
import os
import random
import signal
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import ringfold

from tests.support import reference
from tests.support.service import PROGRAM, Server, free_ports, start, wait_for

MOST_TOKENS = 400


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


def soak(decoders: int, faults: int, hand_overs: int) -> int:
    """Gives the number of steps."""
    pick, ports = random.Random(0), free_ports(hand_overs + 1)
    steps, is_done, running = [0] * decoders, threading.Event(), list[Future[None]]()

    def await_steps() -> None:
        before = steps.copy()
        wait_for(lambda: min(np.subtract(steps, before)) > 1 or any(map(Future.done, running)))
        for decoder in filter(Future.done, running):
            decoder.result()
        time.sleep(pick.random() * 0.05)

    with contextlib.ExitStack() as stack:

        def serve(index: int) -> Server:
            flags = [f"--listen=127.0.0.1:{ports[index]}", "--metrics-listen=127.0.0.1:0"]
            flags += [f"--hand-over-to=127.0.0.1:{port}" for port in ports[index + 1 :][:1]]
            flags += ["--backend=cpu", f"--workers={2 + index % 2}", "--heartbeat-timeout=2"]
            return stack.enter_context(start(PROGRAM, "serve", *flags)).await_ready()

        server, share = serve(0), hand_overs + 1
        client = stack.enter_context(ringfold.Client(server.address))
        with ThreadPoolExecutor(decoders) as pool:
            running += [pool.submit(decode, client, i, steps, is_done) for i in range(decoders)]
            try:
                for index in range(share):
                    for _ in range(faults * index // share, faults * (index + 1) // share):
                        await_steps()
                        status, fate = server.status(), pick.random()
                        for worker in pick.sample(status["workers"], 1 + (fate > 0.8)):
                            os.kill(worker["pid"], signal.SIGSTOP if fate < 0.1 else signal.SIGKILL)
                        server.await_epoch_after(status["epoch"])
                    await_steps()
                    if index < hand_overs:
                        old, server = server, serve(index + 1)
                        old.process.terminate()
                        old.process.wait(60)
            finally:
                is_done.set()
        for decoder in running:
            decoder.result()
        wait_for(lambda: not any(x["context_bytes"] for x in server.status()["workers"]))
    return sum(steps)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev soak-contexts", description=__doc__)
    for name, default in ("decoders", 32), ("faults", 200), ("hand-overs", 10):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    flags, begin = parser.parse_args(), time.monotonic()
    if flags.decoders < 1 or min(flags.faults, flags.hand_overs) < 0:
        parser.error("it needs a decoder, and 0 or more faults and hand-overs")
    steps = soak(flags.decoders, flags.faults, flags.hand_overs)
    print(
        f"{steps} steps through {flags.faults} faults and {flags.hand_overs} hand-overs in "
        f"{time.monotonic() - begin:.0f} s. No result was wrong, and no caller saw an error."
    )


if __name__ == "__main__":
    main()
