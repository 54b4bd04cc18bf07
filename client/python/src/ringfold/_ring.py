"""The drop-ins for ring-flash-attn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ringfold import _autograd, _flash, _groups
from ringfold._flash import unpack
from ringfold._options import Order
from ringfold._ranks import Attender


@dataclass(frozen=True)
class Family:
    """The six functions for one order of tokens, which cuts each sequence by itself.

    In "contiguous" order rank i has the ith of `world` pieces. In "zigzag" order it has the ith
    from each end of twice as many. `return_attn_probs` gives `(out, lse, None)`.
    """

    order: Order

    def _attend(
        self,
        qkv: Sequence[Tensor],
        cuts: tuple[Tensor, int] | None,
        rules: Any,
        group: Any,
        client: Attender | None,
    ) -> Any:
        dropout, scale, causal, window_size, alibi_slopes, return_attn_probs = rules
        options = {"dropout": dropout, "scale": scale, "causal": causal, "order": self.order}
        options["alibi_slopes"] = alibi_slopes
        client = None if client is None else _autograd.blocking(client)
        boundaries = None if cuts is None else (cuts[0], cuts[0], cuts[1], cuts[1])
        name = _groups.name_of(group)
        out, lse = _flash.attend(client, qkv, boundaries, window_size, options, group=name)
        return (out, lse, None) if return_attn_probs else out

    def func(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        group: Any = None,
        *,
        client: Attender | None = None,
    ) -> Any:
        """Attention over the tokens of all ranks. Each gives its [batch, tokens, heads, dim]."""
        rules = dropout_p, softmax_scale, causal, window_size, alibi_slopes, return_attn_probs
        return self._attend((q, k, v), None, rules, group, client)

    def kvpacked_func(
        self,
        q: Tensor,
        kv: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        group: Any = None,
        *,
        client: Attender | None = None,
    ) -> Any:
        """With k and v as [batch, tokens, 2, heads, dim]."""
        rules = dropout_p, softmax_scale, causal, window_size, alibi_slopes, return_attn_probs
        return self._attend((q, *unpack("kv", kv)), None, rules, group, client)

    def qkvpacked_func(
        self,
        qkv: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        group: Any = None,
        *,
        client: Attender | None = None,
    ) -> Any:
        """With q, k and v as [batch, tokens, 3, heads, dim]."""
        rules = dropout_p, softmax_scale, causal, window_size, alibi_slopes, return_attn_probs
        return self._attend(unpack("qkv", qkv), None, rules, group, client)

    def varlen_func(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens: Tensor,
        max_seqlen: int,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        group: Any = None,
        *,
        client: Attender | None = None,
    ) -> Any:
        """For [tokens, heads, dim]. The boundaries and `max_seqlen` count one rank's tokens."""
        rules = dropout_p, softmax_scale, causal, window_size, alibi_slopes, return_attn_probs
        return self._attend((q, k, v), (cu_seqlens, max_seqlen), rules, group, client)

    def varlen_kvpacked_func(
        self,
        q: Tensor,
        kv: Tensor,
        cu_seqlens: Tensor,
        max_seqlen: int,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        group: Any = None,
        *,
        client: Attender | None = None,
    ) -> Any:
        """The varlen function, with k and v as [tokens, 2, heads, dim]."""
        rules = dropout_p, softmax_scale, causal, window_size, alibi_slopes, return_attn_probs
        qkv = q, *unpack("kv", kv, is_varlen=True)
        return self._attend(qkv, (cu_seqlens, max_seqlen), rules, group, client)

    def varlen_qkvpacked_func(
        self,
        qkv: Tensor,
        cu_seqlens: Tensor,
        max_seqlen: int,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        group: Any = None,
        *,
        client: Attender | None = None,
    ) -> Any:
        """The varlen function, with q, k and v as [tokens, 3, heads, dim]."""
        rules = dropout_p, softmax_scale, causal, window_size, alibi_slopes, return_attn_probs
        views = unpack("qkv", qkv, is_varlen=True)
        return self._attend(views, (cu_seqlens, max_seqlen), rules, group, client)
