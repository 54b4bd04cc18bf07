"""A saved context opens, whole, on any server or engine."""

import asyncio
import itertools
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch.distributed as dist
from ranks import run_ranks
from test_contexts import SPEC, check, tokens

import ringfold
from tests.support import reference
from tests.support.service import ROOT, run, run_json

FORMATS = [
    {"dtype": "float32"},
    {"dtype": "bfloat16", "value_dim": 3, "page_tokens": 7},
    {"dtype": "float16", "latent": True, "value_dim": 4},
    {"dtype": "bfloat16", "storage": "float8_e4m3", "page_tokens": 5},
    {"dtype": "float32", "storage": "float8_e4m3", "latent": True, "value_dim": 2},
    {"dtype": "float32", "keep_tokens": 9, "page_tokens": 4},
]


@pytest.fixture(params=["client", "engine"])
def keeper(request):
    return request.getfixturevalue(request.param)


def fill(keeper, options, length):
    """A context, and the tensors of one more step."""
    rng, dtype = np.random.default_rng(length), options["dtype"]
    q, k = (reference.normal(rng, (length + 2, 3, 6), dtype) for _ in "qk")
    v = reference.normal(rng, (length + 2, 3, options.get("value_dim", 6)), dtype)
    kv = [k] if options.get("latent") else [k, v]
    context = keeper.context(kv_heads=3, head_dim=6, **options)
    for part in slice(length // 2), slice(length // 2, length):
        context.append(*(x[part] for x in kv))
    return context, [x[length:] for x in (q, *kv)]


def round_trip(source, target, options, length, folder):
    context, step = fill(source, options, length)
    context.save(folder / "first")
    with context, target.load_context(folder / "first") as twin:
        assert (twin.length, twin.info.spec.storage) == (length, options.get("storage"))
        twin.save(folder / "second")
        assert (folder / "first").read_bytes() == (folder / "second").read_bytes()
        for got, wanted in zip(
            *(x.extend(*step, window=(9, 0)) for x in (twin, context)), strict=True
        ):
            np.testing.assert_allclose(np.float32(got), np.float32(wanted), rtol=2**-7, atol=1e-6)
    return (folder / "first").read_bytes()


@pytest.mark.parametrize("length", [0, 61])
@pytest.mark.parametrize("options", FORMATS)
def test_every_format_between_any_two(client, engine, servers, options, length, tmp_path):
    with ringfold.Client(servers(1).address) as other:
        pairs = itertools.pairwise([client, other, engine, client])
        assert len({round_trip(*pair, options, length, tmp_path) for pair in pairs}) == 1


def files_in_a_group():
    with (
        ringfold.Engine(1, group=dist.group.WORLD) as engine,
        ringfold.Engine(1) as alone,
        tempfile.TemporaryDirectory() as own,
    ):
        folder = Path(engine.all_gather(own)[0])
        for options in FORMATS:
            wanted = round_trip(alone, alone, options, 61, Path(own))
            dist.barrier()
            assert round_trip(engine, engine, options, 61, folder) == wanted
            dist.barrier()
        context, step = fill(engine, FORMATS[1], 61)
        with pytest.raises(
            (FileNotFoundError, ringfold.InvalidArgumentError), match="No such file"
        ):
            context.save(folder / "missing" / "file")
        context.extend(*step)


def test_a_group_of_engines_writes_the_same_file():
    run_ranks(3, files_in_a_group)


def test_pages_larger_than_a_message(client, engine, tmp_path):
    options = {"dtype": "float32", "storage": "float8_e4m3", "page_tokens": 2**16}
    files = {
        round_trip(*pair, options, 100_000, tmp_path)
        for pair in [(client, engine), (engine, client)]
    }
    assert len(files) == 1


def test_the_file_is_safetensors(keeper, tmp_path):
    _, k, v = tokens(20)
    with keeper.context(**SPEC, page_tokens=8) as context:
        context.append(k, v)
        context.save(tmp_path / "file")
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600
    read = safetensors.numpy.load_file(tmp_path / "file")
    np.testing.assert_array_equal(read["kv"], np.concatenate([k, v], -1))


def test_a_file_of_version_1(keeper):
    """Token t's key is 0, and its value is t + the head's index + the element's / 8."""
    for name in "context-1.safetensors", "context-1-float8.safetensors":
        with keeper.load_context(ROOT / "tests/formats" / name) as context:
            assert (context.length, context.info.spec.page_tokens) == (5, 2)
            out, _ = context.attend(np.zeros((5, 2, 4), np.float16), window=(0, 0))
        wanted = np.arange(5)[:, None, None] + np.arange(2)[:, None] + np.arange(4) / 8
        np.testing.assert_allclose(out, wanted, rtol=2**-4 if "float8" in name else 0)


def with_header(whole, change):
    size = int.from_bytes(whole[:8], "little")
    change(header := json.loads(whole[8 : 8 + size]))
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + whole[8 + size :]


def test_a_wrong_file_is_refused_with_the_cause(keeper, tmp_path):
    whole = (ROOT / "tests/formats/context-1.safetensors").read_bytes()

    def saying(**fields):
        return with_header(whole, lambda header: header["__metadata__"].update(fields))

    before = {info.id for info in keeper.contexts()}
    for content, words in [
        (b"", "truncated"),
        (whole[:40], "truncated"),
        (whole[:-1], "truncated"),
        (whole + b"0", "goes on after"),
        (b"PK\3\4 an archive", "not safetensors"),
        (safetensors.numpy.save({"kv": np.zeros(3)}), "not a saved context"),
        (saying(version="2"), "of version .2., and this Ringfold reads 1"),
        (saying(length="6"), "should hold only"),
        (saying(length="9" * 30), "its length is"),
        (saying(evicted="2"), "its evicted is"),
        (saying(head_dim="0"), "head_dim"),
        (with_header(whole, lambda header: header.update(__metadata__=[1])), "not a saved context"),
    ]:
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(ringfold.InvalidArgumentError, match=words):
            keeper.load_context(tmp_path / "file")
    with pytest.raises(FileNotFoundError):
        keeper.load_context(tmp_path / "missing")
    assert {info.id for info in keeper.contexts()} <= before


def test_a_failed_save_harms_no_earlier_file(keeper, tmp_path, monkeypatch):
    (tmp_path / "file").write_text("earlier")

    def interrupt(_):
        raise KeyboardInterrupt

    with keeper.context(**SPEC) as context, monkeypatch.context() as patch:
        context.append(*tokens(20)[1:])
        patch.setattr(os, "fsync", interrupt)
        with pytest.raises(KeyboardInterrupt):
            context.save(tmp_path / "file")
    with pytest.raises(ringfold.NotFoundError):
        context.save(tmp_path / "file")
    assert [x.read_text() for x in tmp_path.iterdir()] == ["earlier"]


def test_a_file_that_does_not_fit_leaves_nothing(engine, tmp_path):
    context = engine.context(kv_heads=1, head_dim=128, dtype="float32")
    context.append(*[np.ones((40_000, 1, 128), np.float32)] * 2)
    context.save(tmp_path / "file")
    with ringfold.local(1, backend="cpu", flags=["--memory-limit=32M"]) as client:
        with pytest.raises(ringfold.ResourceExhaustedError, match="iB"):
            client.load_context(tmp_path / "file")
        assert (client.contexts(), client.status().workers[0].context_bytes) == ([], 0)


def test_asyncio(server, tmp_path):
    q, k, v = tokens(20)

    async def main():
        async with ringfold.AsyncClient(server.address) as client:
            async with await client.context(**SPEC) as context:
                await context.append(k, v)
                await context.save(tmp_path / "file")
            async with await client.load_context(tmp_path / "file") as twin:
                return await twin.attend(q[:2])

    check(asyncio.run(main()), q[:2], k, v)


def test_the_command_line(client, server, tmp_path):
    first, at = ROOT / "tests/formats/context-1.safetensors", f"--server={server.address}"
    loaded = run("contexts", "load", first, at).stdout.strip()
    assert loaded in run("contexts", at).stdout
    assert [
        x["length"] for x in run_json("contexts", "list", at)["contexts"] if x["id"] == loaded
    ] == [5]
    assert run("contexts", "save", loaded, "-o", tmp_path / "file", at).returncode == 0
    assert (tmp_path / "file").read_bytes() == first.read_bytes()
    refused = run("contexts", "drop", loaded, "nothing", at)
    assert (refused.returncode, "no context 'nothing'" in refused.stderr) == (2, True)
    assert loaded in [info.id for info in client.contexts()]
    assert run("contexts", "drop", loaded, at).returncode == 0
    assert loaded not in [info.id for info in client.contexts()]
