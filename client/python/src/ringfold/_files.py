"""Users' files."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeAlias

from ringfold import _options

Name: TypeAlias = str | os.PathLike[str]


def path(name: Name) -> Path:
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise _options.invalid("path", name, "the name of a file")
    return Path(name)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[IO[bytes]]:
    """A file that only its owner can read. It takes its name if the block ends without an error."""
    target = target.resolve()
    if target.exists() and not target.is_file():
        raise _options.invalid("path", str(target), "a regular file, or a new one")
    with tempfile.NamedTemporaryFile(
        dir=target.parent, prefix=".ringfold-", delete=False
    ) as partial:
        try:
            yield partial
            partial.flush()
            os.fsync(partial.fileno())
            os.replace(partial.name, target)
        finally:
            Path(partial.name).unlink(missing_ok=True)
