"""Raw gRPC calls, as a client that was written from the .proto file makes them."""

import importlib
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import grpc
import numpy as np

from tests.support.reference import DTYPES, Tensors
from tests.support.service import ROOT

SERVICE = "ringfold.v1.AttentionService"


def _generate() -> Any:
    """The API's messages, generated as a user would."""
    with tempfile.TemporaryDirectory() as folder:
        proto = ROOT / "proto/ringfold/v1"
        command = ["protoc", f"-I{proto}", f"--python_out={folder}", "attention.proto"]
        subprocess.run(command, check=True)
        sys.path.append(folder)
        try:
            return importlib.import_module("attention_pb2")
        finally:
            sys.path.remove(folder)


pb = _generate()


def open_channel(address: str) -> grpc.Channel:
    # With a fixed window, a reply that nobody reads soon stops.
    settings = {"enable_http_proxy": 0, "http2.bdp_probe": 0, "max_reconnect_backoff_ms": 200}
    return grpc.insecure_channel(address, [(f"grpc.{k}", v) for k, v in settings.items()])


def start_stream(
    channel: grpc.Channel, parts: Iterable[Any], timeout: float = 60, method: str = "attend"
) -> Any:
    """`method` may also be "backward", whose messages are the same on the wire."""
    start = channel.stream_stream(
        f"/{SERVICE}/{method.capitalize()}Stream",
        pb.AttendStreamRequest.SerializeToString,
        pb.AttendStreamResponse.FromString,
    )
    return start(iter(parts), timeout=timeout)


def header(shapes: Mapping[str, Sequence[int]], dtype: str = "float32", **options: Any) -> Any:
    types = {"kv_valid_length": "int32", "key_indices": "int32", "block_mask": "bool"}
    tensors = [
        {"name": name, "dtype": f"DATA_TYPE_{types.get(name, dtype).upper()}", "shape": shape}
        for name, shape in shapes.items()
    ]
    return pb.AttendStreamRequest(header={"tensors": tensors, "options": options})


def chunk(name: str, offset: int, data: bytes) -> Any:
    return pb.AttendStreamRequest(chunk={"tensor": name, "offset": offset, "data": data})


def request(tensors: Tensors, **options: Any) -> Iterator[Any]:
    """The messages of a whole call."""
    shapes = {name: x.shape for name, x in tensors.items()}
    yield header(shapes, tensors["q"].dtype.name, **options)
    for name in sorted(tensors, key=len, reverse=True):
        data = tensors[name].tobytes()
        yield from (chunk(name, at, data[at : at + 2**20]) for at in range(0, len(data), 2**20))


def result_of(replies: Iterable[Any]) -> Tensors:
    parts = list(replies)
    result = {}
    for info in (info for part in parts for info in part.header.tensors):
        data = b"".join(part.chunk.data for part in parts if part.chunk.tensor == info.name)
        dtype = DTYPES[pb.DataType.Name(info.dtype).removeprefix("DATA_TYPE_").lower()]
        result[info.name] = np.frombuffer(data, dtype).reshape(info.shape)
    return result
