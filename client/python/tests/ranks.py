"""Runs a function in several processes that form a Gloo group on loopback."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback

import torch
import torch.distributed as dist

# The ranks are forked from one process that has imported PyTorch, and has started no thread.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch.distributed", "ringfold"])


def _main(rank, world, store, results, environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(seconds=300), world_size=world, rank=rank
    )
    try:
        outcome = pickle.dumps((function(*arguments), None))
    except BaseException:
        outcome = pickle.dumps((None, traceback.format_exc()))
    results.send_bytes(outcome)
    results.recv_bytes()  # It stays until the test has every result.


def run_ranks(world, function, *arguments, absent=(), seconds=500):
    """Each rank's `function(*arguments)`. Those in `absent` are to die or freeze, and give None."""
    with tempfile.TemporaryDirectory() as folder:
        processes, awaited, results = [], {}, [None] * world
        try:
            for rank in range(world):
                ours, theirs = _CONTEXT.Pipe()
                given = (
                    rank,
                    world,
                    f"{folder}/store",
                    theirs,
                    dict(os.environ),
                    function,
                    arguments,
                )
                process = _CONTEXT.Process(target=_main, args=given)
                process.start()
                theirs.close()
                processes.append((process, ours))
                if rank not in absent:
                    awaited[ours] = rank
            deadline = time.monotonic() + seconds
            while awaited:
                ready = multiprocessing.connection.wait(awaited, deadline - time.monotonic())
                assert ready, f"ranks {list(awaited.values())} hang"
                for pipe in ready:
                    rank = awaited.pop(pipe)
                    results[rank], failure = pickle.loads(pipe.recv_bytes())
                    assert failure is None, f"on rank {rank}:\n{failure}"
            return results
        finally:
            for process, pipe in processes:
                process.kill()
                process.join()
                pipe.close()
