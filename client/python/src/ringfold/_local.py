"""A private service, as a child process."""

import contextlib
import importlib.util
import os
import re
import secrets
import select
import shutil
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from typing import IO, Literal

from ringfold import _options
from ringfold._client import Client
from ringfold._errors import InvalidArgumentError, UnavailableError

_START_SECONDS, _STOP_SECONDS = 600, 10
_USAGE_ERROR = 2  # The program's exit status.

# The guards' inputs. A forked child that kept one open would keep the service alive.
_lifelines: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def _close_lifelines() -> None:
    for lifeline in _lifelines:
        lifeline.close()


os.register_at_fork(after_in_child=_close_lifelines)


class _Service:
    """`ringfold serve` on free loopback ports. It does not outlive this process."""

    def __init__(self, command: Sequence[str], token: str, shared_memory: bool) -> None:
        self._owner = os.getpid()
        with contextlib.ExitStack() as stack:
            folders = []
            if shared_memory:
                folder = tempfile.mkdtemp(prefix="ringfold-", dir="/dev/shm")
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                command, folders = [*command, f"--shared-memory={folder}"], [folder]
            # Neither file has a name, so nothing is left behind.
            log = stack.enter_context(tempfile.TemporaryFile("a+", errors="replace"))
            tokens = stack.enter_context(tempfile.TemporaryFile("w"))
            print(token, file=tokens, flush=True)
            # In a process group of its own, it is spared the Ctrl-C that interrupts a call.
            self._server = subprocess.Popen(
                [*command, f"--token-file=/proc/self/fd/{tokens.fileno()}"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                pass_fds=[tokens.fileno()],
                process_group=0,
            )
            stack.enter_context(self._server)
            stack.callback(self._server.kill)
            # The guard's input ends when this process does, even by SIGKILL. The kernel's own
            # signal for that would also come when the thread that started the service ends.
            guard = [
                "/bin/sh",
                "-c",
                'read line; rm -rf -- "$@"; kill -s KILL 0',
                "guard",
                *folders,
            ]
            self._guard = subprocess.Popen(
                guard, stdin=subprocess.PIPE, process_group=self._server.pid
            )
            stack.enter_context(self._guard)
            stack.callback(os.killpg, self._server.pid, signal.SIGKILL)
            assert self._guard.stdin is not None
            _lifelines.add(self._guard.stdin)

            assert self._server.stdout is not None
            output = select.poll()
            output.register(self._server.stdout, select.POLLIN)
            line = self._server.stdout.readline() if output.poll(1000 * _START_SECONDS) else ""
            if not (ready := re.match(r"ready grpc=(\S+) metrics=(\S+)", line)):
                self._wait()
                log.seek(0)
                usage = self._server.returncode == _USAGE_ERROR
                raise (InvalidArgumentError if usage else UnavailableError)(
                    f"{command[0]} did not start: {log.read()[-2000:].strip()}"
                )
            self.address, self.metrics_address = ready[1], ready[2]
            self._resources = stack.pop_all()

    def _wait(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._server.wait(_STOP_SECONDS)

    def stop(self) -> None:
        if os.getpid() == self._owner:  # Not in a forked child that exits.
            with self._resources:
                self._server.terminate()
                self._wait()


class LocalClient(Client):
    """The client that `local` returns. Closing it stops the service."""

    token: str
    """What another client, such as an `AsyncClient`, needs in order to use the service."""
    metrics_address: str

    def __init__(self, command: Sequence[str], shared_memory: bool, path: _options.Path) -> None:
        self.token = secrets.token_urlsafe()  # Every user of the host can reach loopback.
        service = _Service(command, self.token, shared_memory)
        self._stop = weakref.finalize(self, service.stop)
        self.metrics_address = service.metrics_address
        super().__init__(service.address, token=self.token, path=path)

    def close(self) -> None:
        """Disconnects, and stops the service."""
        super().close()
        self._stop()


def _find_program(program: str | os.PathLike[str] | None) -> str:
    if program is None and (runtime := importlib.util.find_spec("ringfold_runtime")):
        for folder in runtime.submodule_search_locations or ():
            if packaged := shutil.which(os.path.join(folder, "bin/ringfold")):
                return packaged
    name = "ringfold" if program is None else os.fspath(program)
    if (found := shutil.which(name)) is None:
        raise FileNotFoundError(
            f"ringfold.local needs the program {name!r}: install the package's [runtime] extra, "
            "put it on PATH, or give its path as program="
        )
    return found


def local(
    workers: int | None = None,
    *,
    threads: int | None = None,
    backend: Literal["auto", "cpu", "cuda"] | None = None,
    shared_memory: bool = False,
    path: _options.Path = "auto",
    flags: Sequence[str] = (),
    program: str | os.PathLike[str] | None = None,
) -> LocalClient:
    """Starts a private service, waits until it is ready, and returns its client.

    The service stops when the client is closed or collected, or when this process ends.

    Args:
        workers: by default one for each GPU, or 2.
        threads: for each CPU worker. By default the cores are shared out.
        shared_memory: gives it a private folder for regions that are files. A client in this
            network namespace needs none, since it lends the service its memory.
        path: the client's default.
        flags: other flags of `ringfold serve`, such as "--memory-limit=4G".
        program: a path, or a name to look for on PATH. By default the [runtime] extra's, or else
            `ringfold` on PATH.
    """
    found = _find_program(program)
    if isinstance(flags, str):
        raise _options.invalid("flags", flags, "a list of strings")
    named = {"workers": workers, "threads": threads, "backend": backend}
    command = [found, "serve", "--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0"]
    command += [f"--{name}={value}" for name, value in named.items() if value is not None]
    if not any(str(flag).startswith("--drain-timeout") for flag in flags):
        command.append(
            "--drain-timeout=0.5"
        )  # Its contexts have no user once the client is closed.
    shared_memory = _options.flag("shared_memory", shared_memory)
    return LocalClient([*command, *flags], shared_memory, _options.path(path))
