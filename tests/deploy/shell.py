"""Runs commands, and servers for the length of a test."""

import contextlib
import os
import subprocess
from pathlib import Path

# Everything here is on loopback, or in a network of the test's own.
DIRECT = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}


def attempt(*command, timeout=240, **options) -> subprocess.CompletedProcess:
    words = [str(word) for word in command]
    return subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)


def output(*command, **options) -> str:
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{done.args}\n{done.stdout}{done.stderr}"
    return done.stdout


@contextlib.contextmanager
def background(log: Path, *command):
    """If the block fails, the end of the log is printed."""
    words = [str(word) for word in command]
    with (
        log.open("w") as file,
        subprocess.Popen(words, stdout=file, stderr=file, env=DIRECT) as process,
    ):
        try:
            yield process
        except BaseException:
            print(f"{log}:\n{log.read_text()[-4000:]}")
            raise
        finally:
            process.kill()
