"""Private services, and that none is left behind."""

import concurrent.futures
import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ringfold
from tests.support.service import PROGRAM, wait_for


def stat(pid):
    return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()


def is_running(pid):
    try:
        return stat(pid)[0] != "Z"
    except OSError:
        return False


def processes(worker):
    """Those in a worker's process group: the coordinator, the guard and the workers."""
    found = set()
    for path in Path("/proc").glob("[0-9]*"):
        try:
            if stat(path.name)[2] == stat(worker)[2]:
                found.add(int(path.name))
        except OSError:
            continue
    assert len(found) >= 3
    assert os.getpid() not in found
    return found


def test_it_serves_its_owner_until_closed(qkv):
    # It must outlive the thread that starts it.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        start = thread.submit(ringfold.local, 2, threads=1, flags=["--memory-limit=64M"])
    with start.result() as client:
        status = client.status()
        assert (status.state, status.world_size) == ("ready", 2)
        assert "1 thread" in status.workers[0].device
        assert client.attention(*qkv).out.shape == qkv[0].shape
        assert client.address.startswith("127.0.0.1:")
        with ringfold.Client(client.address) as other, pytest.raises(ringfold.UnauthenticatedError):
            other.attention(*qkv)
        pids = processes(status.workers[0].pid)
    wait_for(lambda: not any(map(is_running, pids)))
    client.close()


def test_it_stops_when_collected():
    client = ringfold.local(workers=1, program=PROGRAM)
    pids = processes(client.status().workers[0].pid)
    del client
    gc.collect()
    wait_for(lambda: not any(map(is_running, pids)))


OWNER = """
import os, sys, ringfold
client = ringfold.local(workers=1)
if os.fork() == 0:
    sys.exit()  # Which must leave the service to the parent.
os.wait()
if os.fork() == 0:
    sys.stdin.read()  # Nor must a child that outlives the parent keep the service alive.
    os._exit(0)
print(client.status().workers[0].pid, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("status", [0, -signal.SIGKILL])
def test_it_stops_with_its_owner(status):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER], **pipes) as owner:
        pids = processes(int(owner.stdout.readline()))
        if status != 0:
            owner.kill()
            wait_for(lambda: not any(map(is_running, pids)))
    assert owner.returncode == status
    wait_for(lambda: not any(map(is_running, pids)))


def test_failures_to_start(tmp_path):
    with pytest.raises(ringfold.InvalidArgumentError, match=r"(?s)did not start.*--workers"):
        ringfold.local(workers=-1)
    with pytest.raises(ringfold.InvalidArgumentError, match="a list of strings"):
        ringfold.local(flags="--threads=1")
    with pytest.raises(FileNotFoundError, match="put it on PATH"):
        ringfold.local(program=tmp_path / "missing")
    broken = tmp_path / "broken"
    broken.write_text("#!/bin/sh\necho no device >&2; exit 1\n")
    broken.chmod(0o700)
    with pytest.raises(ringfold.UnavailableError, match="did not start: no device"):
        ringfold.local(program=broken)
