"""Bad tensors, flags and files get a clear error, and harm nothing."""

import json
import os
import pickle
import resource
import struct
import subprocess
import zipfile

import numpy as np
import pytest
from helpers import check, qkv

from tests.support.reference import Options
from tests.support.service import PROGRAM, run

T, PACKED = qkv(), qkv(batch=None)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"q": T["q"], "k": T["k"]}, "'v' is missing"),
        (T | {"query": T["q"]}, "given twice"),
        (T | {"atn_mask": np.ones(16, bool)}, "unknown tensor 'atn_mask'"),
        (T | {"attention_mask": np.arange(16)[None] // 12 * -10000}, "holds -10000; expected 0"),
        (T | {"x\n\x1b[31m": T["q"]}, r"'x\n\x1b[31m'"),
        ({x: T[x].astype(np.float64) for x in T}, "float64[1,16,4,8]; expected the type float32"),
        (T | {"v": T["v"].astype(np.float16)}, "the same type"),
        (T | {"q": T["q"][0, 0]}, "'q' is float32[4,8]"),
        (T | {"k": T["k"][0]}, "number of dimensions"),
        (T | {"k": qkv(batch=2)["k"]}, "batch size"),
        (T | {"v": T["v"][:, :9]}, "number of tokens"),
        (T | {"k": T["k"][..., :5]}, "head size"),
        (qkv(heads=6, kv_heads=4), "6 query heads to be a multiple of the 4"),
        (qkv(dim=577), "expected 1 to 576"),
        (T | {"cu_seqlens_q": np.array([0, 16])}, "packed input"),
        (PACKED | {"cu_seqlens_q": np.array([1, 16])}, "starts at 1"),
        (PACKED | {"cu_seqlens_q": np.array([0, 9, 8, 16])}, "falls from 9 to 8"),
        (
            PACKED | {"cu_seqlens_q": np.array([0, 2**64 - 1], np.uint64)},
            "expected the number of tokens, 16",
        ),
        (PACKED | {"cu_seqlens_q": np.array([0.0, 16.0])}, "integer type"),
        (PACKED | {"cu_seqlens_k": np.array([0, 16])}, "without cu_seqlens_q"),
        (
            PACKED | {"cu_seqlens_q": np.array([0, 4, 16]), "attn_mask": np.ones(8, bool)},
            "of one length",
        ),
        (qkv(8, 16) | {"position_ids": np.arange(8)[None]}, "as many queries as keys"),
        (T | {"kv_valid_length": np.array([-1])}, "holds -1"),
        (T | {"attention_mask": np.ones((1, 1, 16, 16), bool)}, "named attn_mask"),
        (T | {"attn_mask": np.ones((16, 15), bool)}, "broadcasts to [1,4,16,16]"),
        (T | {"attn_mask": np.ones((16, 16), np.int64)}, "expected the type bool"),
        (T | {"alibi_slopes": np.ones(3, np.float32)}, "[4] or [1,4]"),
        (T | {"sinks": np.array([0, np.nan, 0, 0])}, "nan at index 1"),
    ],
)
def test_bad_tensors(tensors, message, save, refuse):
    assert message in refuse("attend", save(tensors))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--scale=inf", "--scale"),
        ("--scale=1e300", "scale is 1e+300"),
        ("--softcap=-1", "softcap is -1"),
        ("--window=3", "--window is '3'"),
        ("--window=-2,0", "window is -2,0"),
        ("--diagonal=middle", "--diagonal is 'middle'"),
        ("--diagonal=9223372036854775807", "diagonal is 9223372036854775807"),
        ("--strategy=tree", "--strategy"),
        ("--strategy=hybrid --ulysses-degree=2", "divisor of the number of workers, 3"),
        ("--strategy=ring --ulysses-degree=3", "goes with the strategy hybrid"),
        ("--lse-layout=padded", "for packed input"),
        ("--workers=2", "--workers"),
        ("--casual", "--casual"),
    ],
)
def test_bad_flags(flags, message, save, refuse):
    assert message in refuse("attend", save(T), *flags.split())


def framed(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape, offsets, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"just some text in a file", "not a safetensors file"),
        (pickle.dumps({"q": 1}, 2), ".pt"),
        (struct.pack("<Q", 2**31) + b"{}", "the limit is"),
        (framed(b'{"q": '), "not valid JSON"),
        (framed(b'{"q":' + b"[" * 100_000), "nested too deeply"),
        (framed({"__metadata__": {"a": [{}, {}]}}), "nested too deeply"),
        (framed(b'{"q": {}, "q": {}}'), "two tensors named 'q'"),
        (framed({"q": 5}), "bad entry for 'q'"),
        (framed({"q": entry([-1], [0, 4])}), "bad entry for 'q'"),
        (framed({"q": entry([2**40, 2**40], [0, 0])}), "overflows"),
        (framed({"q": entry([2], [0, 4])}, bytes(4)), "which is 8 bytes"),
        (framed({"q": entry([2**40], [0, 2**42])}), "truncated"),
        (framed({"q": entry([1], [0, 4]), "k": entry([1], [2, 6])}, bytes(6)), "damaged"),
        (framed({"q": entry([1], [0, 1], "F8_E4M3")}, bytes(1)), "F8_E4M3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(content, message, tmp_path, refuse):
    (tmp_path / "in").write_bytes(content)
    assert message in refuse("attend", tmp_path / "in")


def test_foreign_files_are_named(tmp_path, refuse):
    np.savez(tmp_path / "a.npz", **T)
    np.save(tmp_path / "b.npy", T["q"])
    with zipfile.ZipFile(tmp_path / "c", "w") as archive:
        archive.writestr("c/data.pkl", pickle.dumps({}))
    assert "NumPy .npz" in refuse("attend", tmp_path / "a.npz")
    assert "NumPy .npy" in refuse("attend", tmp_path / "b.npy")
    assert "PyTorch .pt" in refuse("attend", tmp_path / "c")
    assert "No such file" in refuse("attend", tmp_path / "absent")
    assert "folder" in refuse("attend", tmp_path)


def test_a_file_cut_anywhere_is_refused_and_the_next_request_works(tmp_path, save, refuse, call):
    whole = save(T).read_bytes()
    for size in (3, 8, 9, 100, 300, len(whole) - 1):
        (tmp_path / "cut").write_bytes(whole[:size])
        assert "truncated" in refuse("attend", tmp_path / "cut")
    check(T, Options(), call("attend", save(T)))


def test_an_output_that_cannot_be_written(tmp_path, server, save):
    arguments = ["attend", save(T), "--server", server.address, "-o"]
    assert run(*arguments, tmp_path / "no/such").returncode == 2
    assert run(*arguments, tmp_path).returncode == 2

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    done = subprocess.run(
        [PROGRAM, *arguments, tmp_path / "out"], preexec_fn=limit, capture_output=True, timeout=60
    )
    assert (done.returncode, b"File too large" in done.stderr) == (1, True)
    assert os.listdir(tmp_path) == ["in.safetensors"]


def test_a_trace_replaces_no_other_file(tmp_path, server, save):
    given, out, link = save(T), tmp_path / "out", tmp_path / "link"
    before = given.read_bytes()
    link.symlink_to("out")
    attend = ["attend", given, "-o", out, "--server", server.address]
    for command, trace in [(attend, given), (attend, link), (["plan", given], given)]:
        done = run(*command, "--trace", f"{tmp_path}/./{trace.name}")
        assert (done.returncode, "--trace would replace" in done.stderr) == (2, True)
    assert (given.read_bytes(), out.exists()) == (before, False)


def test_an_output_goes_through_a_link_to_a_file_that_is_yet_to_be(tmp_path, server, save):
    (tmp_path / "link").symlink_to("out")
    run("attend", save(T), "-o", tmp_path / "link", "--server", server.address).check_returncode()
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "out").is_file()


def test_a_report_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "w") as full:
        command = [PROGRAM, "plan", "--hardware=cpu"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, timeout=60)
    assert (done.returncode, b"stdout" in done.stderr) == (1, True)


def test_a_profile_in_utf16_is_told_to_be_utf8(tmp_path):
    (tmp_path / "profile").write_text('{"flops": 1e12}', encoding="utf-16")
    done = run("plan", "--tokens=8", "--hardware", tmp_path / "profile")
    assert (done.returncode, "UTF-8" in done.stderr) == (2, True)


def test_a_leading_zero_is_not_octal():
    plans = [run("plan", "--hardware=cpu", "--json", "--workers", n) for n in ("010", "10", "8")]
    assert plans[0].stdout == plans[1].stdout != plans[2].stdout


def test_a_token_file_of_comments_is_refused(tmp_path, save, refuse):
    (tmp_path / "tokens").write_text("# none yet\n")
    assert "holds no token" in refuse("attend", save(T), "--token-file", tmp_path / "tokens")


def test_a_request_that_can_never_fit(save, refuse):
    message = refuse("attend", save(qkv(4096)), "--memory-limit=64K", status=1, on=None)
    assert "too large" in message
    assert "64.0 KiB" in message
