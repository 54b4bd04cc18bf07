"""The gRPC API as a client that was written from the .proto file sees it."""

import json
import math

import grpc
import pytest
from helpers import check, grpcurl, qkv

from tests.support.reference import Options
from tests.support.wire import (
    SERVICE,
    chunk,
    header,
    open_channel,
    pb,
    request,
    result_of,
    start_stream,
)

SHAPES = dict.fromkeys("qkv", (1, 2, 1, 2))
DATA = bytes(16)


def tensor(name, shape, values, dtype="FLOAT32"):
    return {"name": name, "dtype": f"DATA_TYPE_{dtype}", "shape": shape, "values": values}


def test_grpcurl_attends_through_reflection(server):
    shape = [2, 1, 1]
    tensors = [tensor("q", shape, [0, 0]), tensor("k", shape, [0, 0]), tensor("v", shape, [1, 3])]
    tensors.append(tensor("kv_valid_length", [1], [2], "INT32"))
    body = {"tensors": tensors, "options": {"causal": True, "strategy": "STRATEGY_RING"}}
    reply = json.loads(grpcurl(server, f"{SERVICE}/Attend", body).stdout)
    assert reply["out"]["values"] == [1, 2]
    assert reply["lse"]["values"] == pytest.approx([0, math.log(2)])
    assert reply["summary"]["strategy"] == "STRATEGY_RING"

    tensors[-1]["values"] = [1.5]
    assert "cannot hold the value 1.5" in grpcurl(server, f"{SERVICE}/Attend", body).stderr


def test_grpcurl_merges(server):
    tensors = [tensor(f"out.{i}", [1, 1, 1], [value]) for i, value in enumerate([2, 4, "NaN"])]
    tensors += [tensor(f"lse.{i}", [1, 1], [value]) for i, value in enumerate([5, 5, "Infinity"])]
    reply = json.loads(grpcurl(server, f"{SERVICE}/Merge", {"tensors": tensors}).stdout)
    assert reply["out"]["values"] == [3]
    assert reply["lse"]["values"] == pytest.approx([5 + math.log(2)])


@pytest.mark.parametrize("service", ["", SERVICE])
def test_health(service, server):
    reply = grpcurl(server, "grpc.health.v1.Health/Check", {"service": service})
    assert json.loads(reply.stdout) == {"status": "SERVING"}


def test_chunks_may_be_interleaved_and_end_anywhere(server):
    t = qkv(40, heads=3)
    messages = [header({x: t[x].shape for x in t}, causal=True, strategy=pb.STRATEGY_HEADS)]
    for offset in range(0, t["q"].nbytes, 101):
        messages += [chunk(x, offset, t[x].tobytes()[offset : offset + 101]) for x in "vqk"]
    with open_channel(server.address) as channel:
        replies = list(start_stream(channel, messages))
    check(t, Options(causal=True), result_of(replies))
    assert replies[-1].summary.strategy == pb.STRATEGY_HEADS


def test_one_stream_takes_requests_in_turn_however_they_are_cut(server):
    cases = [qkv(40, heads=3), qkv(7, 90, seed=1), qkv(40, heads=3, seed=2)]
    messages = []
    for t, is_whole in zip(cases, (True, False, True), strict=True):
        first, *rest = request(t, causal=True)
        parts = [{"header": first.header}, *({"chunks": [x.chunk]} for x in rest), {"done": True}]
        whole = {"header": first.header, "chunks": [x.chunk for x in rest], "done": True}
        messages += [whole] if is_whole else parts
    messages.append({"done": True})
    with open_channel(server.address) as channel:
        replies = channel.stream_stream(
            f"/{SERVICE}/AttendMany",
            pb.AttendManyRequest.SerializeToString,
            pb.AttendManyResponse.FromString,
        )((pb.AttendManyRequest(**x) for x in messages), timeout=60)
        for t in cases:
            reply = next(replies)
            assert reply.HasField("summary")
            parts = [{"header": reply.header}, *({"chunk": x} for x in reply.chunks)]
            check(t, Options(causal=True), result_of(pb.AttendStreamResponse(**x) for x in parts))
        with pytest.raises(grpc.RpcError, match="must begin with a header"):
            next(replies)


def bad_streams():
    start, whole = header(SHAPES), [chunk(x, 0, DATA) for x in "qkv"]
    newer = header(SHAPES)
    newer.header.options.MergeFromString(b"\xf8\x07\x01")  # Field 127.
    return {
        "must begin with a header": whole,
        "must be a chunk": [start, start],
        "but only 0 came": [start, *whole[:2]],
        "'q' is repeated": [start, *whole, whole[0]],
        "'k' is missing: one came with offset 8": [start, chunk("k", 8, DATA[8:])],
        "16 bytes, but 17 came": [start, chunk("v", 0, bytes(17))],
        "no such tensor": [start, chunk("w", 0, DATA)],
        "must be sent first": [header(SHAPES | {"kv_valid_length": [1]}), *whole],
        "overflows": [header(SHAPES | {"k": [2**31, 2**31, 2**31, 2]})],
        "cannot be negative": [header(SHAPES | {"k": [1, -2, 1, 2]})],
        "the limits are": [header(dict.fromkeys("qkv", (2**40, 0, 1, 2)))],
        "strategy is 99": [header(SHAPES, strategy=99)],
        "field number 127": [newer],
    }


def test_bad_streams_are_refused_and_free_their_memory(server):
    with open_channel(server.address) as channel:
        for message, stream in bad_streams().items():
            with pytest.raises(grpc.RpcError) as error:
                list(start_stream(channel, stream))
            assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT, message
            assert message in error.value.details()
            good = [header(SHAPES), *(chunk(x, 0, DATA) for x in "qkv")]
            assert list(start_stream(channel, good))[-1].HasField("summary")
    assert [worker["reserved_bytes"] for worker in server.status()["workers"]] == [0, 0, 0]


def test_a_huge_claim_is_refused_before_any_data(server):
    with open_channel(server.address) as channel, pytest.raises(grpc.RpcError) as error:
        list(start_stream(channel, [header(dict.fromkeys("qkv", (1, 2**28, 64, 128)))]))
    assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
