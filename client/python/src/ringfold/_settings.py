"""A call's keywords that are not tensors, checked as the client checks them, as plain values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ringfold import _options, _schema

_ATTEND = type(_schema.Method("AttendStream").request().header.options)
_MERGE = type(_schema.Method("MergeStream").request().header.options)


class Settings(NamedTuple):
    """The bindings read these by name."""

    layout: str
    lse_layout: str
    lse_base: str
    out_dtype: str
    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    diagonal: str | int = "bottom-right"
    scale: float | None = None
    softcap: float = 0.0
    block_size: tuple[int, int] | None = None
    dropout: float = 0.0
    seed: int | None = None
    strategy: str = "auto"
    ulysses_degree: int = 0
    row_offsets: tuple[int, ...] = ()
    rows: int | None = None


_MOST_KNOWN = 256
_known: dict[str | None, Settings] = {}


def _given(message: Any, name: str, default: Any = None) -> Any:
    return getattr(message, name) if message.HasField(name) else default


def _read(is_merge: bool, x: Any) -> Settings:
    settings = Settings(
        _schema.enum_name("Layout", x.format.layout) or "bshd",
        _schema.enum_name("LseLayout", x.format.lse_layout) or "bhs",
        _schema.enum_name("LseBase", x.format.lse_base) or "e",
        _schema.enum_name("DataType", x.format.out_dtype) or "",
    )
    if is_merge:
        return settings._replace(row_offsets=tuple(x.row_offsets), rows=_given(x, "rows"))
    alignment = _schema.enum_name("Alignment", x.alignment) or "bottom-right"
    return settings._replace(
        causal=x.causal,
        window=(_given(x.window, "left", -1), _given(x.window, "right", -1)),
        diagonal=_given(x, "diagonal_offset", alignment),
        scale=_given(x, "scale"),
        softcap=x.softcap,
        block_size=(x.block_size.queries, x.block_size.keys) if x.HasField("block_size") else None,
        dropout=x.dropout,
        seed=_given(x, "seed"),
        strategy=_schema.enum_name("Strategy", x.strategy) or "auto",
        ulysses_degree=x.ulysses_degree,
    )


def read(options: Mapping[str, object], *, is_merge: bool = False) -> Settings:
    key = None if is_merge else _options.plain_key(options)
    if (settings := _known.get(key)) is None:
        message = _MERGE() if is_merge else _ATTEND()
        _options.fill(message, options)
        settings = _read(is_merge, message)
        if key is not None:
            if len(_known) >= _MOST_KNOWN:
                _known.clear()
            _known[key] = settings
    return settings
