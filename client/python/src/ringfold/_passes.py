"""The forward and backward pass on real tensors: what the operators run."""

import math
from typing import Any

import torch
from torch import Tensor

from ringfold import _arguments, _groups, _handles, _mask_gradient, _varlen
from ringfold._errors import FailedPreconditionError, InvalidArgumentError

_WIDEST_VALUES = 576


def _prepare(
    is_collective: bool, qkv: tuple[Tensor, ...], others: Any, given: dict[str, Any]
) -> tuple[Any, tuple[Tensor, ...], dict[str, Any]]:
    """The client, q, k and v without their padding, and the keywords of its call."""
    options = _arguments.decode(others, given)
    client, group = options.pop("client", None), options.pop("group", None)
    if group is not None:
        client = _groups.rank_in(group, client)
    elif client is None:
        raise InvalidArgumentError("the operator has no client: call it through ringfold.torch")
    has_peers = _handles.has_peers(client)
    if "max_seqlen_q" in options:
        try:
            queries = _varlen.real_tokens("q", len(qkv[0]), options)
            keys = _varlen.real_tokens("k", len(qkv[1]), options)
            if group is not None:
                _varlen.make_global(client.rank, client.world, options)
        except InvalidArgumentError as error:
            if has_peers:
                client.refuse(error)
            raise
        if group is not None or not has_peers:  # Otherwise they count the tokens of all ranks.
            qkv = qkv[0][:queries], qkv[1][:keys], qkv[2][:keys]
    if has_peers and not is_collective:
        raise FailedPreconditionError(
            f"the program was traced for one rank, but its client is one of {client.world}"
        )
    if "drawn_seed" in options:
        seed = int(options.pop("drawn_seed"))
        options["seed"] = client.all_gather(seed)[0] if has_peers else seed
    return client, qkv, options


def forward(
    is_collective: bool, q: Tensor, k: Tensor, v: Tensor, *others: Tensor | None, **given: Any
) -> tuple[Tensor, Tensor]:
    client, qkv, options = _prepare(is_collective, (q, k, v), others, given)
    out, lse = client.attention(q=qkv[0], k=qkv[1], v=qkv[2], **options)
    if qkv[0] is q:
        return out, lse
    return _varlen.pad(out, 0, len(q)), _varlen.pad(lse, 1, len(q), -math.inf)


def _by_row(dlse: Tensor, lse: Tensor, out: Tensor, options: dict[str, Any]) -> Tensor:
    """The gradient of the natural lse, in the shape of `out` with one column."""
    dlse = dlse.where(lse != -math.inf, 0)  # A loss may well give NaN for a row without keys.
    if options.get("lse_base") == "2":
        dlse = dlse * math.log2(math.e)
    if options.get("lse_layout") == "padded":
        cuts = options.get("cu_seqlens_q")
        places = torch.arange(dlse.shape[2], device=dlse.device)
        dlse = dlse.mT[0] if cuts is None else dlse.mT[places < cuts.to(places).diff()[:, None]]
    has_heads_first = options.get("lse_layout", "bhs") == "bhs"
    return (dlse if has_heads_first == (options.get("layout") == "bhsd") else dlse.mT)[..., None]


def _through_lse(
    client: Any, tensors: tuple[Any, ...], dlse: Tensor, options: dict[str, Any]
) -> list[Tensor | None]:
    """dq, dk, dv and dsinks, for a loss that depends on lse. `dout` may be None.

    The gradient of the scores is P * (dP - sum(dout * out) + dlse), and the backward pass reads
    `out` only for that sum. One more column, with v = 0, dout = 1 and out = -dlse, adds the last
    term. It leaves dP = dout * v as it was, so it is exact with dropout too.
    """
    q, k, v, out, lse, dout = tensors
    column = [v.new_zeros(*v.shape[:-1], 1), -dlse, torch.ones_like(dlse, dtype=q.dtype)]
    is_joined = dout is not None and v.shape[-1] < _WIDEST_VALUES
    zeros = -(v.shape[-1] * is_joined + 1) % 8  # Tensor cores take only multiples of 8.
    column = [torch.nn.functional.pad(x, (0, zeros)) for x in column]
    if is_joined:
        column = [torch.cat(x, -1) for x in zip((v, out, dout), column, strict=True)]
    wide = options | {"out_dtype": "float32"}
    dq, dk, dv = result = client.backward(q, k, column[0], column[1], lse, column[2], **wide)
    if is_joined:
        return [dq, dk, dv[..., : v.shape[-1]].contiguous(), result.dsinks]
    if dout is None:
        return [dq, dk, v.new_zeros(v.shape), result.dsinks]
    rest = client.backward(*tensors, **options)
    dsinks = None if rest.dsinks is None else rest.dsinks + result.dsinks
    return [dq + rest.dq, dk + rest.dk, rest.dv, dsinks]


def backward(
    is_collective: bool, *tensors: Any, wants_dmask: bool = False, **given: Any
) -> tuple[Tensor, ...]:
    dout, dlse, out, lse, q, k, v, *others = tensors
    client, qkv, options = _prepare(is_collective, (q, k, v), others, given)
    if qkv[0] is not q:
        rows = len(qkv[0])
        dout, out = (x if x is None else x[:rows] for x in (dout, out))
        dlse, lse = (x if x is None else x[:, :rows] for x in (dlse, lse))
    # A compiled graph passes zeros for a result that the loss does not use. Ranks must not differ.
    if dlse is not None and not is_collective and not dlse.any():
        dlse = None
    if dout is not None or dlse is None:
        dout = q.new_zeros(out.shape) if dout is None else dout.to(q.dtype)
    if dlse is None:
        dq, dk, dv = result = client.backward(*qkv, out, lse, dout, **options)
        dsinks = result.dsinks
    else:
        dlse = _by_row(dlse, lse, out, options)
        dq, dk, dv, dsinks = _through_lse(client, (*qkv, out, lse, dout), dlse, options)
    if qkv[0] is not q:
        dq, dk, dv = (_varlen.pad(x, 0, len(y)) for x, y in ((dq, q), (dk, k), (dv, v)))
    dmask = (
        _mask_gradient.compute(client, qkv, dout, dlse, options) if wants_dmask else q.new_empty(0)
    )
    return dq, dk, dv, dmask, q.new_empty(0) if dsinks is None else dsinks.to(options["sinks"])
