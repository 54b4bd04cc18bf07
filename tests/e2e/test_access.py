"""TLS, client certificates and tokens."""

import os
import shutil
import subprocess

import pytest
from helpers import FIXED, check, grpcurl, qkv

from tests.support.certificates import Authority
from tests.support.reference import Options
from tests.support.service import ANY_PORTS, run, serve, wait_for
from tests.support.wire import SERVICE

TOKEN, OTHER_TOKEN = "first-0123456789", "second-0123456789"


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("credentials")


@pytest.fixture
def ours(folder):
    return Authority(folder, "ours")


@pytest.fixture
def theirs(folder):
    return Authority(folder, "theirs")


def identity(authority, name):
    cert, key = authority.issue(name)
    return [f"--tls-cert={cert}", f"--tls-key={key}"]


def answers(server, *flags):
    return run("status", "--server", server.address, *flags).returncode == 0


def methods_of(server, flags):
    """Ringfold's, as reflection lists them."""

    def listed(*service):
        command = ["grpcurl", *flags, server.address, "list", *service]
        return subprocess.check_output(command, text=True, timeout=60).split()

    return [m for service in listed() if service.startswith("ringfold.") for m in listed(service)]


def test_tls_needs_trust_and_the_right_name(ours, theirs, save, call, refuse):
    with serve(2, *identity(ours, "server"), *FIXED) as server:
        attend = ["attend", save(qkv())]
        for flags in (
            ["--tls-ca", theirs.cert],
            ["--tls"],
            ["--tls-ca", ours.cert, "--tls-server-name=elsewhere.test"],
        ):
            assert "TLS handshake" in refuse(*attend, *flags, status=1, on=server)
        assert "may need TLS" in refuse(*attend, "--retries=0", status=1, on=server)
        check(qkv(), Options(), call(*attend, "--tls-ca", ours.cert, on=server))
        assert server.get("/readyz") == "ready\n"


def test_tls_to_a_plain_server_fails_clearly(save, refuse):
    assert "andshake" in refuse("attend", save(qkv()), "--tls", "--retries=0", status=1)


def test_mutual_tls_needs_a_trusted_certificate(ours, theirs, save, call, refuse):
    with serve(2, *identity(ours, "server"), f"--tls-client-ca={ours.cert}", *FIXED) as server:
        attend = ["attend", save(qkv()), "--tls-ca", ours.cert, "--retries=0"]
        for flags in [], identity(theirs, "client"):
            assert "certificate" in refuse(*attend, *flags, status=1, on=server)
        check(qkv(), Options(), call(*attend, *identity(ours, "client"), on=server))
        assert server.log.read_text().count("request done") == 1


def test_certificates_are_reloaded(ours, theirs, folder):
    def install(authority):
        """As Kubernetes does: one link is swapped."""
        version = folder / authority.cert.stem
        version.mkdir()
        for file, name in zip([*authority.issue("server"), authority.cert], "cka", strict=True):
            shutil.copy(file, version / name)
        (folder / "next").symlink_to(version)
        os.replace(folder / "next", folder / "now")
        return [f"--tls-ca={authority.cert}", *identity(authority, "client")]

    old, now = install(ours), folder / "now"
    files = [f"--tls-cert={now}/c", f"--tls-key={now}/k", f"--tls-client-ca={now}/a"]
    with serve(1, *files, *FIXED) as server:
        assert answers(server, *old)
        new = install(theirs)
        wait_for(lambda: answers(server, *new))
        assert not answers(server, *old)
        assert not answers(server, new[0], *old[1:])


def test_tokens_guard_every_call_but_health(ours, folder, save, call, refuse, monkeypatch):
    tokens = folder / "tokens"
    tokens.write_bytes(f"\ufeff# Teams\r\n{TOKEN}\r\n\r\n".encode())
    flags = [*identity(ours, "server"), f"--token-file={tokens}", "--log-level=debug"]
    with serve(2, *flags, *FIXED) as server:
        trust, curl = ["--tls-ca", ours.cert], ["-cacert", ours.cert]
        attend = ["attend", save(qkv()), *trust]
        assert "needs a bearer token" in refuse(*attend, status=1, on=server)
        methods = methods_of(server, curl)
        assert f"{SERVICE}.BackwardStream" in methods
        for method in methods:
            assert "Unauthenticated" in grpcurl(server, method, flags=curl).stderr, method
        assert "SERVING" in grpcurl(server, "grpc.health.v1.Health/Check", flags=curl).stdout
        for wrong in OTHER_TOKEN, TOKEN[:-1], TOKEN + "0":
            monkeypatch.setenv("RINGFOLD_TOKEN", wrong)
            assert "token is wrong" in refuse(*attend, status=1, on=server)
        check(qkv(), Options(), call(*attend, "--token-file", tokens, on=server))

        monkeypatch.setenv("RINGFOLD_TOKEN", OTHER_TOKEN)
        tokens.write_text(OTHER_TOKEN)
        wait_for(lambda: answers(server, *trust))
        tokens.unlink()
        wait_for(lambda: answers(server, *trust) and "keeping the last" in server.log.read_text())
        monkeypatch.setenv("RINGFOLD_TOKEN", TOKEN)
        assert not answers(server, *trust)

        assert server.metrics()['ringfold_requests_total{code="UNAUTHENTICATED",method="attend"}']
        assert "0123456789" not in server.log.read_text() + server.get("/metrics")


def test_credentials_that_cannot_work_stop_the_start(ours, theirs, folder):
    (cert, key), (_, other_key) = ours.issue("server"), theirs.issue("server")
    (folder / "empty").write_text("# Nobody yet\n")
    (folder / "spaced").write_text("alice s3cret\n")
    for flags, message in [
        (["--tls-cert", cert], "requires --tls-key"),
        (["--tls-client-ca", cert], "requires --tls-cert"),
        (["--tls-cert", cert, "--tls-key", other_key], "a certificate and its unencrypted key"),
        (["--tls-cert", key, "--tls-key", cert], "a certificate and its unencrypted key"),
        (["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", key], "holds no certificate"),
        (["--token-file", folder / "absent"], "No such file"),
        (["--token-file", folder], "Is a directory"),
        (["--token-file", folder / "empty"], "holds no token"),
        (["--token-file", folder / "spaced"], "line 1"),
    ]:
        done = run("serve", *ANY_PORTS, *flags)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
        assert "s3cret" not in done.stderr
