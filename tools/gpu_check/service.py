"""Runs the bundled program, and passes it tensors in files."""

import contextlib
import json
import os
import re
import select
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

HERE = Path(__file__).resolve().parents[1]
PROGRAM = HERE / "ringfold_runtime/bin/ringfold"
TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "I64": torch.int64,
}
DEADLINE = time.monotonic() + 450  # The whole check stays under 8 minutes.


def seconds_left(most: float = 120) -> float:
    if (left := DEADLINE - time.monotonic()) <= 0:
        raise TimeoutError("the check is out of time")
    return min(most, left)


def environment() -> dict[str, str]:
    """NCCL and cuDNN from PyTorch's wheels in case the system has none."""
    wheels = Path(torch.__file__).parents[1] / "nvidia"
    folders = [*sorted(wheels.glob("*/lib")), os.environ.get("LD_LIBRARY_PATH")]
    return {**os.environ, "LD_LIBRARY_PATH": ":".join(str(f) for f in folders if f)}


def execute(*command: object) -> str:
    done = subprocess.run(
        list(map(str, command)),
        env=environment(),
        capture_output=True,
        text=True,
        timeout=seconds_left(),
    )
    if done.returncode != 0 or "failed the self-test" in done.stderr:
        raise RuntimeError(done.stdout[-2000:] + done.stderr[-2000:])
    return done.stdout


def ringfold(*arguments: object) -> Any:
    return json.loads(execute(PROGRAM, *arguments, "--json"))


@contextlib.contextmanager
def serve(*flags: str) -> Iterator[str]:
    listeners = ["--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0", "--log-level=warning"]
    with (
        tempfile.TemporaryFile("r+") as log,
        subprocess.Popen(
            [str(PROGRAM), "serve", *listeners, *flags],
            env=environment(),
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        try:
            assert process.stdout is not None
            has_line = select.select([process.stdout], [], [], seconds_left())[0]
            if not (
                ready := re.match(
                    r"ready grpc=(\S+)", process.stdout.readline() if has_line else ""
                )
            ):
                raise RuntimeError("the server did not start")
            yield f"--server={ready[1]}"
        finally:
            process.kill()
            log.seek(0)
            print(said := log.read(), end="", file=sys.stderr)
        # Our own kernel steps in for a refusal, and must not pass for cuDNN.
        if "cuDNN refused" in said:
            raise RuntimeError("cuDNN refused a block")


def save(path: Path, tensors: dict[str, Any]) -> None:
    header, size = {}, 0
    for name, x in tensors.items():
        kind = next(key for key, dtype in TYPES.items() if dtype == x.dtype)
        header[name] = {"dtype": kind, "shape": x.shape, "data_offsets": [size, size + x.nbytes]}
        size += x.nbytes
    data = bytearray(size)
    torch.frombuffer(data, dtype=torch.uint8).copy_(
        torch.cat([x.contiguous().flatten().view(torch.uint8).cpu() for x in tensors.values()])
    )
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def load(path: Path) -> dict[str, Any]:
    data = bytearray(path.read_bytes())
    start = 8 + struct.unpack_from("<Q", data)[0]
    return {
        name: torch.frombuffer(
            memoryview(data)[start:][slice(*e["data_offsets"])], dtype=TYPES[e["dtype"]]
        ).view(e["shape"])
        for name, e in json.loads(data[8:start]).items()
    }
