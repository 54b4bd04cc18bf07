"""The parts that turn arrays into messages, against NumPy, protobuf and the proto file."""

import dataclasses
import typing

import numpy as np
import pytest

import ringfold
from ringfold import _arrays, _chunks, _options, _schema

ATTEND = _schema.Method("AttendStream")
STEP = _schema.Method("Step", "ContextService")
RECEIVED = _chunks.Framing(ATTEND.response, "chunk")


def test_pieces_are_the_row_major_bytes():
    rng = np.random.default_rng(0)
    for _ in range(500):
        shape = rng.integers(0 if rng.random() < 0.1 else 1, 7, rng.integers(0, 5))
        array = np.asarray(rng.integers(0, 250, shape), rng.choice(["u1", "<f2", ">i4", "<f8"]))
        steps = (slice(None, None, rng.choice([1, 1, 2, -1])) for _ in shape)
        array = array[(*steps, ...)].transpose(rng.permutation(len(shape)))
        limit = int(rng.integers(8, 200))
        pieces = list(_arrays.pieces(array, limit))
        want = array.astype(array.dtype.newbyteorder("<")).tobytes()
        assert b"".join(pieces) == _arrays.to_bytes(array) == want
        assert all(0 < len(piece) <= limit for piece in pieces)


def test_pieces_of_a_contiguous_array_are_full_views():
    array = np.zeros((3, 100), np.float32)
    pieces = list(_arrays.pieces(array, 256))
    assert [len(piece) for piece in pieces] == [256, 256, 256, 256, 176]
    assert all(np.shares_memory(piece, array) for piece in pieces)


@pytest.mark.parametrize("offset", [0, 127, 128, 2**40])
@pytest.mark.parametrize("size", [1, 120, 127, 128, 2**14, 2**21])
def test_framing_is_protobufs(offset, size):
    data = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    chunk = {"tensor": "out.12", "offset": offset, "data": data.tobytes()}
    wire = _chunks.Framing(ATTEND.request, "chunk").encode(data, tensor="out.12", offset=offset)
    assert wire == ATTEND.request(chunk=chunk).SerializeToString()

    wire = ATTEND.response(chunk=chunk).SerializeToString()
    _, [(fields, view)] = RECEIVED.decode(wire)
    assert (fields.tensor, fields.offset, view) == tuple(chunk.values())
    assert size < 2**20 or view.obj is wire


@pytest.mark.parametrize("size", [3, 2**20])
def test_a_message_with_several_parts(size):
    chunks = [{"tensor": name, "data": name[0].encode() * size} for name in ("out", "lse")]
    wire = STEP.response(header={}, chunks=chunks, summary={"flops": 2}, travel=1)
    response, found = _chunks.Framing(STEP.response, "chunks").decode(wire.SerializeToString())
    assert [{"tensor": fields.tensor, "data": data} for fields, data in found] == chunks
    assert (response.HasField("header"), response.summary.flops, response.travel) == (True, 2, 1)


@pytest.mark.parametrize("unknown", [b"\x78\x81\x01", b"\x7a\x02hi", b"\x7d\x1a\x02\x1a\x00"])
def test_fields_from_a_newer_server_are_skipped(unknown, monkeypatch):
    monkeypatch.setattr(_chunks, "WORTH_FRAMING", 0)

    def frame(chunk):
        return b"\x12" + bytes([len(chunk)]) + chunk

    chunk = ATTEND.response(chunk={"tensor": "out", "offset": 3, "data": b"abc"}).chunk
    known = chunk.SerializeToString()
    inside = frame(unknown + known), frame(known + unknown)
    for wire in (*inside, unknown + frame(known), frame(known) + unknown):
        _, [(fields, data)] = RECEIVED.decode(wire)
        assert (fields.tensor, fields.offset, data) == ("out", 3, b"abc")


def test_replies_have_every_field_of_the_proto_file():
    def compare(kind, message):
        hints = typing.get_type_hints(kind)
        assert set(hints) == set(message.fields_by_name), f"update {kind.__name__} in _replies.py"
        for name, hint in hints.items():
            inner = message.fields_by_name[name].message_type
            if inner and typing.get_origin(hint) is not dict:
                compare(
                    next(filter(dataclasses.is_dataclass, (hint, *typing.get_args(hint)))), inner
                )

    compare(ringfold.Status, _schema.Method("GetStatus").response.DESCRIPTOR)
    compare(ringfold.Summary, ATTEND.response().summary.DESCRIPTOR)
    fork = _schema.Method("ForkContext", "ContextService")
    compare(ringfold.ContextInfo, fork.response().context.DESCRIPTOR)


@pytest.mark.parametrize(
    ("method", "keywords"),
    [("AttendStream", ringfold.AttentionOptions), ("MergeStream", ringfold.MergeOptions)],
)
def test_keywords_are_the_options_of_the_proto_file(method, keywords):
    def names(message):
        for field in message.fields:
            if field.name in ("format", "reporting"):
                yield from names(field.message_type)
            else:
                oneof = field.containing_oneof
                yield oneof.name if oneof and len(oneof.fields) > 1 else field.name

    options = set(names(_schema.Method(method).request().header.options.DESCRIPTOR))
    others = {*ringfold.PathOptions.__annotations__, *_options.AttentionTensors.__annotations__}
    options -= {"traceparent", "tracestate"}  # They come from the caller's span.
    assert set(keywords.__annotations__) - (others - {"label"}) == options
    assert options <= set(_options._FIELDS)


def test_the_type_of_strategy_lists_them_all():
    assert set(typing.get_args(_options.Strategy)) == {"auto", *_schema.enum("Strategy")}
