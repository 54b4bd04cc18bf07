"""An engine's contexts, to and from their files. In a group, every rank makes the call."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ringfold import _arrays, _files, _schema, _session
from ringfold._errors import InvalidArgumentError
from ringfold._options import ContextOptions
from ringfold._paged_calls import Format
from ringfold._pages import Table

if TYPE_CHECKING:
    from ringfold._engine import Engine

_MOST_HEADER_BYTES = 2**16


def _together(engine: "Engine", terms: dict[str, str], work: Callable[[], None]) -> None:
    """If it fails on one rank, all raise."""

    def state() -> tuple[dict[str, str], None]:
        work()
        return terms, None

    engine._agree(state)


def _tokens(engine: "Engine", format: Format, table: Table) -> Iterator[bytes]:
    """Each page's in turn."""
    _, heads, head_dim, value_dim, is_latent, is_float8, _ = format
    scales = heads * (head_dim + (0 if is_latent else value_dim))
    for rank, memory in table.filled():
        own = b""
        if memory is not None:
            tokens = _arrays.to_numpy("a page", memory).reshape(-1, table.token_bytes).copy()
            if is_float8:  # No kernel writes these bytes, so they may be anything of the process's.
                tokens[:, scales + 2 * heads :] = 0
                tokens[:, scales + 1 :: 2] *= not is_latent
            own = tokens.tobytes()
        yield own if engine.world == 1 else engine._exchange(own)[rank]


def save(engine: "Engine", format: Format, keep: int | None, table: Table, path: Path) -> None:
    """Rank 0 writes the file."""
    saved = format, keep, table.length, table.evicted
    terms = {"the call": "save", "the context": repr(saved)}
    _together(engine, terms, engine._session.native.finish)
    pages = _tokens(engine, format, table)

    def write() -> None:
        try:
            if engine.rank == 0:
                with _files.replacing(path) as file:
                    file.write(_session.bindings().file_header(saved))
                    file.writelines(pages)
        finally:
            for _ in pages if engine.world > 1 else ():  # The ranks must stay in step.
                pass

    _together(engine, terms, write)


def load(engine: "Engine", path: Path, create: Callable[..., Table]) -> None:
    """Each rank reads its own pages, into the table that `create` gives for a context's options."""
    terms = {"the call": "load_context"}

    def read() -> None:
        with path.open("rb") as file:
            size, start = os.fstat(file.fileno()).st_size, file.read(_MOST_HEADER_BYTES)
            format, keep, length, evicted = saved = _session.bindings().read_file_header(
                start, size
            )
            terms["the file"] = repr(saved)
            dtype, heads, head_dim, value_dim, is_latent, is_float8, page_tokens = format
            options = ContextOptions(
                value_dim=value_dim,
                latent=is_latent,
                storage="float8_e4m3" if is_float8 else None,
                page_tokens=page_tokens,
                keep_tokens=keep,
            )
            table = create(heads, head_dim, _schema.enum_name("DataType", dtype), options)
            table.allocate(evicted, length)
            offset = size - (length - evicted) * table.token_bytes
            for _, memory in table.filled():
                file.seek(offset)
                if memory is not None and file.readinto(memory) < len(memory):
                    raise InvalidArgumentError("the file was truncated while it was being read")
                offset += page_tokens * table.token_bytes

    _together(engine, terms, read)
