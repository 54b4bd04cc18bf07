"""Mixed requests and contexts from many clients, on every path, with cancels, invalid requests and
worker kills, against a server that it starts on loopback. Fails on a wrong result, a hang, or
growing memory or descriptors."""

import argparse
import contextlib
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import grpc
import numpy as np
import ringfold

from bench.measure import table
from tests.support import reference
from tests.support.service import STRATEGIES, Server, serve, wait_for
from tests.support.wire import chunk, open_channel, request, result_of, start_stream

HANG_SECONDS = 120
PATHS = ["auto", "direct", "shared"]
MOST_GROWTH = {"MiB": 24, "descriptors": 8}  # From the second fifth of the run to the last.


@dataclass
class Case:
    keywords: dict[str, Any]
    parts: list[Any]
    rows: list[int]
    expected: reference.Expected


def some_keys(rng: np.random.Generator, queries: tuple[int, ...], keys: int) -> reference.Array:
    return (rng.random((*queries, keys + 1)).argsort()[..., :12] - 1).astype(np.int32)


def make_case(seed: int) -> Case:
    rng, pick = np.random.default_rng(seed), random.Random(seed)
    dtype, longest = pick.choice(list(reference.DTYPES)), pick.choice([8, 100, 100, 1500])
    batch, queries, keys = pick.randint(1, 2), pick.randint(1, longest), pick.randint(1, longest)
    kv_heads, group, dim = pick.randint(1, 2), pick.randint(1, 3), pick.choice([5, 32, 64])
    tensors = {x: reference.normal(rng, (batch, keys, kv_heads, dim), dtype) for x in "kv"}
    tensors["q"] = reference.normal(rng, (batch, queries, kv_heads * group, dim), dtype)
    if pick.random() < 0.3:
        tensors["kv_valid_length"] = rng.integers(0, keys + 1, batch, np.int32)
    size = (pick.choice([7, 64]), pick.choice([16, 128])) if pick.random() < 0.2 else None
    if size is not None:
        tensors["block_mask"] = (
            rng.random((batch, 1, -(-queries // size[0]), -(-keys // size[1]))) < 0.4
        )
    if pick.random() < 0.2:
        tensors["key_indices"] = some_keys(rng, (batch, queries), keys)
    options = reference.Options(
        pick.random() < 0.5, (pick.choice([-1, -1, 40]), -1), block_size=size
    )
    name = pick.choice(STRATEGIES)
    keywords = {**tensors, "causal": options.causal, "window": options.window, "strategy": name}
    keywords["block_size"] = size
    strategy = "STRATEGY_" + name.upper().replace("AUTO", "UNSPECIFIED")
    parts = request(
        tensors,
        causal=options.causal,
        window={"left": options.window[0]},
        strategy=strategy,
        block_size=size and {"queries": size[0], "keys": size[1]},
    )
    rows = pick.choices(range(batch * queries), k=16)
    return Case(keywords, list(parts), rows, reference.attend(tensors, options, rows))


def use_contexts(client: ringfold.Client, pick: random.Random) -> None:
    """Appends to a context, forks and truncates it, and checks each step against its own copy."""
    rng, dtype = np.random.default_rng(pick.getrandbits(32)), pick.choice(list(reference.DTYPES))
    pages = pick.choice([1, 7, 64])
    contexts = [client.context(kv_heads=2, head_dim=16, dtype=dtype, page_tokens=pages)]
    held = [reference.normal(rng, (2, 0, 2, 16), dtype)]
    try:
        for _ in range(4):
            i, fate = pick.randrange(len(contexts)), pick.random()
            length = pick.randint(0, held[i].shape[1])
            if fate < 0.25:
                contexts.append(contexts[i].fork(length))
                held.append(held[i][:, :length])
            elif fate < 0.5:
                contexts[i].truncate(length)
                held[i] = held[i][:, :length]
            count = pick.choice([1, 1, 40])
            q, kv = (reference.normal(rng, x, dtype) for x in [(count, 4, 16), (2, count, 2, 16)])
            held[i] = np.concatenate([held[i], kv], 1)
            tensors = {"q": q, "k": held[i][0], "v": held[i][1]}
            if pick.random() < 0.3:
                tensors["key_indices"] = some_keys(rng, (count,), held[i].shape[1])
            out, lse = contexts[i].extend(
                q, kv[0], kv[1], key_indices=tensors.get("key_indices"), path=pick.choice(PATHS)
            )
            reference.attend(tensors, reference.Options(causal=True)).check(out, lse.T)
    finally:
        for context in contexts:
            with contextlib.suppress(ringfold.UnavailableError):
                context.drop()


class Soak:
    def __init__(self, server: Server, requests: int) -> None:
        self.server = server
        self.python = ringfold.Client(server.address, timeout=HANG_SECONDS, retries=0)
        self.cases = [make_case(seed) for seed in range(200)]
        self.outcomes: Counter[str] = Counter()
        self.seeds = iter(range(requests))
        self.done = 0
        self.lock = threading.Lock()

    def call_from_python(self, case: Case, path: str, is_cut_short: bool) -> str:
        timeout = random.uniform(0.001, 0.1) if is_cut_short else None
        try:
            result = self.python.attention(**case.keywords, path=path, timeout=timeout)
        except ringfold.UnavailableError:
            return "UNAVAILABLE"
        except ringfold.DeadlineExceededError:
            if is_cut_short:
                return "DEADLINE_EXCEEDED"
            raise
        out, lse = reference.by_row({"out": result.out, "lse": result.lse})
        case.expected.check(out[case.rows], lse[case.rows])
        return f"OK, {result.path}"

    def attempt(self, channel: grpc.Channel, pick: random.Random) -> str:
        if pick.random() < 0.2:
            try:
                use_contexts(self.python, pick)
            except ringfold.UnavailableError:
                return "UNAVAILABLE"
            return "OK, with contexts"
        case, fate = pick.choice(self.cases), pick.random()
        if pick.random() < 0.4:
            return self.call_from_python(case, pick.choice(PATHS), is_cut_short=fate > 0.9)
        is_invalid, is_cancelled = fate < 0.1, fate > 0.9
        spoilt = [case.parts[:-1], case.parts[1:], [*case.parts, chunk("q", 0, b"1")]]
        call = start_stream(
            channel, pick.choice(spoilt) if is_invalid else case.parts, HANG_SECONDS
        )
        if is_cancelled:
            time.sleep(pick.random() * 0.1)
            call.cancel()
        try:
            out, lse = reference.by_row(result_of(call))
        except grpc.RpcError as error:
            allowed = {
                "UNAVAILABLE": True,
                "INVALID_ARGUMENT": is_invalid,
                "CANCELLED": is_cancelled,
            }
            if not allowed.get(error.code().name):
                raise
            return str(error.code().name)
        if is_invalid:
            raise AssertionError("an invalid request succeeded")
        case.expected.check(out[case.rows], lse[case.rows])
        return "OK"

    def client(self) -> None:
        with open_channel(self.server.address) as channel:
            for seed in self.seeds:
                deadline, outcome = time.monotonic() + HANG_SECONDS, "UNAVAILABLE"
                while outcome == "UNAVAILABLE":
                    if time.monotonic() > deadline:
                        raise TimeoutError("the group did not come back")
                    outcome = self.attempt(channel, random.Random(seed))
                    with self.lock:
                        self.outcomes[outcome] += 1
                    time.sleep(0.1 * (outcome == "UNAVAILABLE"))
                with self.lock:
                    self.done += 1


def regions(pid: int) -> list[str]:
    """The name of a lent region for each of a process's descriptors of one."""
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    return [target for target in targets if target.startswith("/memfd:ringfold-")]


def usage(name: str, pid: int) -> dict[tuple[str, str], float]:
    """Without loans, which come and go with the calls. That none is left is checked at the end."""
    resident, shared = map(int, Path(f"/proc/{pid}/statm").read_text().split()[1:3])
    lent = regions(pid)
    connections = len(set(lent)) if name == "coordinator" else 0
    return {
        (name, "MiB"): (resident - shared) * os.sysconf("SC_PAGE_SIZE") / 2**20,
        (name, "descriptors"): len(os.listdir(f"/proc/{pid}/fd")) - len(lent) - connections,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev soak", description=__doc__)
    for name, default in ("requests", 10_000), ("clients", 32), ("kills", 50):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    flags = parser.parse_args()
    if min(flags.clients, flags.kills) < 1 or flags.requests < 10 * flags.kills:
        parser.error("it needs a client, a kill, and 10 requests for each kill")

    samples, begin, pick = [], time.monotonic(), random.Random(0)
    with (
        serve(3, "--backend=cpu", "--memory-limit=12MiB") as server,
        ThreadPoolExecutor(flags.clients) as pool,
    ):
        soak = Soak(server, flags.requests)
        survivor = server.worker_pids()[0]  # It lives through every epoch, so it would show a leak.
        clients = [pool.submit(soak.client) for _ in range(flags.clients)]
        try:
            for kill in range(1, flags.kills + 1):
                while soak.done < flags.requests * kill // (flags.kills + 1):
                    for client in filter(Future.done, clients):
                        client.result()
                    time.sleep(0.01)
                samples.append(usage("coordinator", server.process.pid) | usage("worker", survivor))
                status = server.status()
                os.kill(pick.choice(status["workers"][1:])["pid"], signal.SIGKILL)
                server.await_epoch_after(status["epoch"])
            for client in clients:
                client.result()
        finally:
            for _ in soak.seeds:  # After a failure, this stops the other clients.
                pass
        status = server.status()
        soak.python.close()
        wait_for(lambda: not regions(server.process.pid) and not regions(survivor), 30)
        is_held = status["running_requests"] or any(x["context_bytes"] for x in status["workers"])
        if is_held or status["workers"][0]["pid"] != survivor:
            raise SystemExit(f"the group did not end as it should: {status}")

    print(f"{soak.done} requests and {flags.kills} kills in {time.monotonic() - begin:.0f} s")
    print(f"Attempts: {dict(soak.outcomes)}. No result was wrong, and no call hung.\n")
    fifth = max(1, len(samples) // 5)
    parts = samples[fifth : 2 * fifth] or samples, samples[-fifth:]
    levels = {key: [median(s[key] for s in part) for part in parts] for key in samples[0]}
    table(
        ["", "second fifth", "last fifth"],
        ([", ".join(k), *map(round, v)] for k, v in levels.items()),
    )
    if grown := [
        key for key, (early, late) in levels.items() if late - early > MOST_GROWTH[key[1]]
    ]:
        raise SystemExit(f"these grew: {grown}")


if __name__ == "__main__":
    main()
