"""FlashAttention-2's packed functions and FlashAttention-3's, against autograd in float64."""

import inspect
import math
from functools import partial

import exact
import pytest
import torch

import ringfold
import ringfold.torch as rt
from ringfold import flash_attn_interface as fa3


@pytest.fixture(autouse=True)
def registered(engine):
    torch.manual_seed(0)
    rt.register(engine)
    yield
    rt.register(None)


CUTS_Q, CUTS_K = torch.tensor([0, 5, 5, 12]), torch.tensor([0, 2, 6, 12])
FIRST = "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1)"
LAST = "alibi_slopes=None deterministic=False return_attn_probs=False"
FA2, RING = f"{FIRST} softcap=0.0 {LAST}", f"{FIRST} {LAST} group=None"
BOTH = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
DESCALES = "q_descale=None k_descale=None v_descale=None"
RULES = f"{DESCALES} window_size=(-1,-1) attention_chunk=0 softcap=0.0"
FA3 = (
    f"softmax_scale=None causal=False qv=None {RULES} num_splits=1 pack_gqa=None "
    "deterministic=False sm_margin=0 return_attn_probs=False"
)
CACHE = "q k_cache v_cache k=None v=None"
PLACES = "rotary_cos=None rotary_sin=None cache_seqlens=None cache_batch_idx=None"
PLACES += " cache_leftpad=None"
SIGNATURES = {
    rt.flash_attn_func: f"q k v {FA2}",
    rt.flash_attn_kvpacked_func: f"q kv {FA2}",
    rt.flash_attn_qkvpacked_func: f"qkv {FA2}",
    rt.flash_attn_varlen_func: f"q k v {BOTH} {FA2} block_table=None",
    rt.flash_attn_varlen_kvpacked_func: f"q kv {BOTH} {FA2}",
    rt.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {FA2}",
    rt.flash_attn_with_kvcache: f"{CACHE} {PLACES} block_table=None softmax_scale=None "
    "causal=False "
    "window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
    "return_softmax_lse=False",
    fa3.flash_attn_with_kvcache: f"{CACHE} qv=None {PLACES} page_table=None cu_seqlens_q=None "
    f"cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None {DESCALES} softmax_scale=None "
    "causal=False window_size=(-1,-1) attention_chunk=0 softcap=0.0 rotary_interleaved=True "
    "scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 return_softmax_lse=False",
    fa3.flash_attn_func: f"q k v {FA3}",
    fa3.flash_attn_varlen_func: f"q k v {BOTH} seqused_q=None seqused_k=None {FA3}",
    fa3.flash_attn_qkvpacked_func: f"qkv softmax_scale=None causal=False {RULES} "
    "deterministic=False num_heads_q=None sm_margin=0 return_attn_probs=False",
} | {
    getattr(rt, f"{order}ring_flash_attn_{varlen}{form}func"): f"{tensors}{cuts} {RING}"
    for order in ("", "zigzag_")
    for varlen, cuts in [("", ""), ("varlen_", " cu_seqlens max_seqlen")]
    for form, tensors in [("", "q k v"), ("kvpacked_", "q kv"), ("qkvpacked_", "qkv")]
}


def test_the_signatures_are_the_originals():
    for function, signature in SIGNATURES.items():
        *ours, last = inspect.signature(function).parameters.values()
        plain = [str(x.replace(annotation=x.empty)).replace(" ", "") for x in ours]
        assert plain == signature.split()
        assert (last.name, last.kind) == ("client", last.KEYWORD_ONLY)


def test_the_packed_functions():
    slopes = torch.rand(2)
    rules = {"scale": 0.2, "causal": True, "window": (3, 0), "softcap": 2, "alibi_slopes": slopes}
    rest = 0.0, 0.2, True, (3, 0), 2, slopes, False, True

    def two(results):
        return results[0], results[1].where(results[1] != math.inf, -math.inf)

    qkv, q = torch.randn(2, 12, 3, 2, 8), torch.randn(2, 9, 2, 8)
    exact.assert_same_gradients(
        lambda x: two(rt.flash_attn_qkvpacked_func(x, *rest)),
        lambda x: exact.attention(*x.unbind(2), **rules),
        qkv,
    )
    exact.assert_same_gradients(
        lambda q, kv: two(rt.flash_attn_kvpacked_func(q, kv, *rest)),
        lambda q, kv: exact.attention(q, *kv.unbind(2), **rules),
        q,
        qkv[:, :, 1:, :1],
    )
    exact.assert_same_gradients(
        lambda x: two(rt.flash_attn_varlen_qkvpacked_func(x, CUTS_Q, 7, *rest)),
        lambda x: exact.packed(*x.unbind(1), CUTS_Q, CUTS_Q, **rules),
        qkv[0],
    )
    exact.assert_same_gradients(
        lambda q, kv: two(rt.flash_attn_varlen_kvpacked_func(q, kv, CUTS_Q, CUTS_K, 7, 6, *rest)),
        lambda q, kv: exact.packed(q, *kv.unbind(1), CUTS_Q, CUTS_K, **rules),
        qkv[0, :, 0],
        qkv[1, :, 1:],
    )


def test_the_fourth_argument_of_version_3_is_the_scale():
    keywords = {"window_size": (3, -1), "softcap": 2.0, "return_attn_probs": True}
    exact.assert_same_gradients(
        lambda *qkv: fa3.flash_attn_func(*qkv, 0.2, True, **keywords),
        partial(exact.attention, scale=0.2, causal=True, window=(3, 0), softcap=2),
        torch.randn(2, 9, 4, 8),
        *torch.randn(2, 2, 6, 2, 8),
    )


def test_qv_adds_its_product_with_the_values():
    def theirs(q, k, v, qv):
        bias = torch.einsum("bihd,bjd->bhij", qv, v[:, :, 0]) / 24**0.5
        return exact.attention(q, k, v, bias, scale=24**-0.5)[0]

    shapes = (2, 5, 3, 8), (2, 7, 1, 8), (2, 7, 1, 16), (2, 5, 3, 16)
    exact.assert_same_gradients(
        lambda *x: fa3.flash_attn_func(*x[:3], qv=x[3]), theirs, *map(torch.randn, shapes)
    )


@pytest.mark.parametrize("chunk", [1, 4])
def test_chunks_and_the_two_forms_of_qkv(chunk):
    blocks = torch.arange(10) // chunk
    mask = torch.zeros(10, 10).where(blocks[:, None] == blocks, -math.inf)
    exact.assert_same_gradients(
        partial(fa3.flash_attn_qkvpacked_func, attention_chunk=chunk),
        lambda x: exact.attention(*x.unbind(2), mask)[0],
        torch.randn(2, 10, 3, 2, 8),
    )
    exact.assert_same_gradients(
        partial(fa3.flash_attn_qkvpacked_func, attention_chunk=chunk, num_heads_q=4),
        lambda x: exact.attention(*x.split([4, 2, 2], 2), mask)[0],
        torch.randn(2, 10, 8, 8),
    )


@pytest.mark.parametrize("is_compiled", [False, True])
def test_only_the_used_tokens_take_part(is_compiled):
    rows, keys = [0, 1, 2, 5, 6, 7, 8], [2, 3, 4, 6, 7, 8, 9, 10, 11]

    def ours(q, k, v, qv, used_q, used_k):
        given = q, k, v, CUTS_Q, CUTS_K, 7, 6, used_q, used_k, None, True, qv
        return fa3.flash_attn_varlen_func(*given, return_attn_probs=True)

    def theirs(q, k, v, qv):
        cuts = torch.tensor([0, 3, 3, 7]), torch.tensor([0, 0, 3, 9])
        wide = torch.cat([q, qv], 2)[rows], torch.cat([k, v], 2)[keys]
        out, lse = q.new_zeros(q.shape), q.new_full((2, 14), -math.inf)
        out[rows], lse[:, rows] = exact.packed(*wide, v[keys], *cuts, causal=True)
        return out, lse

    if is_compiled:
        ours = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    used_q, used_k, inputs = *torch.tensor([[3, 0, 4], [0, 3, 6]]), torch.randn(4, 14, 2, 8)
    exact.assert_same_gradients(partial(ours, used_q=used_q, used_k=used_k), theirs, *inputs)
    with pytest.raises((ValueError, RuntimeError)[is_compiled], match="seqused_k must"):
        ours(*(x.clone().requires_grad_() for x in inputs), used_q, used_k + 1)


X = torch.ones(12, 3, 2, 8)
VARLEN = *X.unbind(1), CUTS_Q, CUTS_K, 7, 7


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rt.flash_attn_qkvpacked_func(X), r"expected \[batch, tokens, 3, heads"),
        (lambda: rt.flash_attn_kvpacked_func(X, X[None]), r"kv has shape \[1, 12, 3"),
        (lambda: rt.flash_attn_varlen_qkvpacked_func(X[:, 1:], CUTS_Q, 7), r"\[tokens, 3, heads"),
        (lambda: rt.flash_attn_varlen_qkvpacked_func(X, [0, 12], 12), "a torch.Tensor"),
        (lambda: fa3.flash_attn_qkvpacked_func(X, num_heads_q=1), "num_heads_q is 1"),
        (lambda: fa3.flash_attn_qkvpacked_func(X[None], num_heads_q=1), "the 2 of qkv"),
        (lambda: fa3.flash_attn_func(X, X, X, qv=X[1:]), "qv has shape"),
        (lambda: fa3.flash_attn_func(X, X, X, attention_chunk=-1), "attention_chunk is -1"),
        (lambda: fa3.flash_attn_varlen_func(*VARLEN, CUTS_Q), "seqused_q must"),
        (lambda: fa3.flash_attn_varlen_func(*VARLEN, CUTS_Q.diff(), qv=X[1:, 0]), "qv has shape"),
        (lambda: rt.ring_flash_attn_func(X, X, X, group=0), "group is 0"),
    ],
)
def test_invalid_arguments(call, message):
    with pytest.raises(ringfold.InvalidArgumentError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fa3.flash_attn_func(X, X, X, k_descale=X), "k_descale"),
        (lambda: fa3.flash_attn_func(X[:, 1:], X, X, attention_chunk=2), "as many queries"),
        (lambda: fa3.flash_attn_varlen_func(*VARLEN, attention_chunk=2), "needs a batch"),
    ],
)
def test_unsupported_arguments(call, message):
    with pytest.raises(ringfold.UnsupportedError, match=message):
        call()


def test_a_ring_needs_a_process_group_or_a_rank(engine):
    with pytest.raises(ringfold.FailedPreconditionError, match="init_process_group"):
        rt.ring_flash_attn_func(X, X, X)
    torch.testing.assert_close(rt.ring_flash_attn_func(X, X, X, client=engine), X)
