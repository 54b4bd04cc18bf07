"""A client of the service as one rank of a process group."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from ringfold import _arrays, _calls, _options, _ranks, _settings
from ringfold._client import Client
from ringfold._connection import Patience
from ringfold._options import MergeOptions, Order, RankOptions
from ringfold._replies import Gradients, Result
from ringfold._shares import Share

A = TypeVar("A")


class Producer(_ranks.Rank):
    """Has an `Engine`'s calls, but the service computes them. It makes the `Share` for each."""

    def __init__(self, client: Client, group: Any, order: Order = "contiguous") -> None:
        """Every process of `group` has a client of the same server, with the same token."""
        if not isinstance(client, Client):
            raise _options.invalid("client", client, "a ringfold.Client")
        super().__init__(group, order)
        self.client = client

    @_calls.takes_other_names
    def attention(self, q: A, k: A, v: A, **options: Unpack[RankOptions]) -> Result[A]:
        return self.client.attention(q, k, v, **self._shared({"q": q, "k": k, "v": v}, options))

    @_calls.takes_other_names
    def backward(
        self, q: A, k: A, v: A, out: A, lse: A, dout: A, **options: Unpack[RankOptions]
    ) -> Gradients[A]:
        tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout}
        return self.client.backward(q, k, v, out, lse, dout, **self._shared(tensors, options))

    def merge(self, parts: Iterable[tuple[A, A]], **options: Unpack[MergeOptions]) -> Result[A]:
        return self.client.merge(parts, **options)

    def close(self) -> None:
        """Closes the client."""
        self.client.close()

    def __repr__(self) -> str:
        return f"<ringfold.Producer {self.rank} of {self.world}, for {self.client.address}>"

    def _exchange(self, own: bytes) -> Sequence[bytes]:
        return _ranks.gather_objects(self.group, own) if self.world > 1 else [own]

    def _shared(self, tensors: Mapping[str, Any], options: RankOptions) -> dict[str, Any]:
        """The keywords for the client."""

        def state() -> _ranks.Statement:
            _options.check_names(options, RankOptions)
            # The client checks these too, but by then the other ranks would be at the server.
            Patience().override(options)
            _options.progress(options.get("progress"))
            if self.world > 1 and options.get("path") not in (None, "auto", "direct"):
                raise _options.invalid("path", options["path"], "direct, since there is a group")
            arrays = {}
            for name, x in {**tensors, **_options.tensors(options)}.items():
                if _arrays.is_tensor(x) and name not in _options.SMALL_TENSORS:
                    _arrays.check_tensor(name, x)
                    arrays[name] = x
                else:
                    arrays[name] = _arrays.to_numpy(name, x)
            terms, held = self._describe(_settings.read(options), arrays, options)
            return terms, [*held, secrets.token_hex(16)]

        terms, said = self._agree(state)
        queries, keys = _ranks.sharding(terms, said)
        tokens, kv_tokens = (sum(b - a for x in side for a, b in x) for side in (queries, keys))
        share = Share(
            said[0][2],
            self.rank,
            self.world,
            tokens=tokens,
            kv_tokens=kv_tokens,
            ranges=queries[self.rank],
            kv_ranges=keys[self.rank],
        )
        kept = {x: v for x, v in options.items() if x not in ("order", "ranges", "kv_ranges")}
        return kept | {"share": share if self.world > 1 else None}
