"""The operators under PyTorch's tracers and transforms, against their own eager results."""

import functools
import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import ringfold
import ringfold.torch as rt
from ringfold import _arguments, _options
from ringfold import flash_attn_interface as fa3

BACKENDS = "eager", "aot_eager", "inductor"


@pytest.fixture(autouse=True)
def registered(client):
    torch.manual_seed(0)
    torch.compiler.reset()
    rt.register(client)
    yield
    rt.register(None)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def with_gradients(function, inputs):
    """The results, and the gradients of a loss that depends on each."""
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum(x.nan_to_num(posinf=0, neginf=0).sin().sum() for x in results if x is not None)
    return results, torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])


class Spy(TorchDispatchMode):
    """Keeps the calls of Ringfold's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "ringfold":
            self.calls.append((operator, arguments, keywords))
        return operator(*arguments, **(keywords or {}))


def opcheck(function, inputs):
    """Checks the operators that a function and its backward pass call, and returns their names."""
    with Spy() as spy:
        with_gradients(function, inputs)
    forward, (operator, arguments, keywords) = spy.calls
    torch.library.opcheck(*forward)
    torch.library.opcheck(operator, [x if x is None else x.detach() for x in arguments], keywords)
    return [x._opname for x in (forward[0], operator)]


def test_the_operators_take_every_keyword():
    tensors, keywords = _arguments.encode(dict.fromkeys(_options.RankOptions.__annotations__))
    assert (set(tensors), keywords) == ({None}, {})
    names = {x.name for x in torch.ops.ringfold.attention.default._schema.arguments}
    assert set(_options.RankOptions.__annotations__) - names == {"attention_mask"}


CUTS = torch.tensor([0, 2, 2, 7])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 7, 4), {"causal": True, "window": (3, 0), "diagonal": -1}),
        ((2, 4, 4), {"layout": "bhsd", "lse_layout": "bsh", "out_dtype": "float16"}),
        ((2, 7, 4), {"attn_mask": (4, 1, 7), "sinks": (4,), "dropout": 0.3, "seed": 2**64 - 1}),
        ((7, 4), {"cu_seqlens_q": CUTS, "lse_layout": "padded", "lse_base": 2}),
    ],
    ids=["rules", "layouts", "tensors", "padded"],
)
@pytest.mark.parametrize("attender", ["client", "engine"])
def test_opcheck(request, attender, shape, options):
    rt.register(request.getfixturevalue(attender))
    learned = {x: leaves(options[x])[0] for x in ("attn_mask", "sinks") if x in options}
    inputs = [*leaves((*shape, 8), (*shape, 8), (*shape, 5)), *learned.values()]
    opcheck(lambda *x: rt.attention(*x[:3], **options | learned), inputs)


def test_opcheck_of_the_collective_operators(engine):
    function = functools.partial(rt.ring_flash_attn_varlen_func, client=engine)
    names = opcheck(lambda *qkv: function(*qkv, CUTS, 5), leaves(*[(9, 2, 8)] * 3))
    assert names == ["collective_attention", "collective_attention_backward"]


def everything(engine, q, k, v, bias, sinks, cuts):
    """The drop-ins. q is [2,S,4,8], k and v are [2,S,2,8], and `cuts` leaves padding."""
    kv, longest = torch.stack([k, v], 2), q.shape[1]
    qkv = torch.cat([q[:, :, None, :2], kv], 2)
    by_head = [x.transpose(1, 2) for x in (q, k, v)]
    return (
        *rt.attention(q, k, v, attn_mask=bias, sinks=sinks, softcap=2, diagonal=longest // 2),
        *rt.attention(q, k, v, dropout=0.2, seed=2**63, kv_valid_length=[3, 1], lse_base=2),
        rt.scaled_dot_product_attention(*by_head, bias, scale=q.shape[3] ** -0.3, enable_gqa=True),
        rt.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True),
        *rt.flash_attn_func(q, k, v, window_size=(longest // 2, -3), return_attn_probs=True),
        rt.flash_attn_kvpacked_func(q, kv, 0.0, 0.3, True),
        rt.flash_attn_qkvpacked_func(qkv, softcap=1.5),
        rt.flash_attn_varlen_func(q[0], k[0], v[0], cuts, cuts, longest, longest, causal=True),
        rt.flash_attn_varlen_kvpacked_func(q[0], kv[1], cuts, cuts, longest, longest),
        rt.flash_attn_varlen_qkvpacked_func(qkv[0], cuts, longest),
        fa3.flash_attn_func(q, k, v, 0.3, True, q, attention_chunk=4),
        fa3.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), num_heads_q=4),
        fa3.flash_attn_varlen_func(
            q[0], k[0], v[0], cuts, cuts, longest, longest, cuts.diff() // 2
        ),
        rt.ring_flash_attn_qkvpacked_func(qkv, client=engine),
        rt.ring_flash_attn_varlen_kvpacked_func(q[0], kv[0], cuts, longest, client=engine),
    )


@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [
        ("eager", False),
        ("aot_eager", True),
        ("inductor", False),
        pytest.param("inductor", True, marks=pytest.mark.full),
    ],
)
def test_every_drop_in_compiles_to_one_graph(engine, backend, dynamic):
    rt.register(engine)
    function = functools.partial(everything, engine)
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    later = (13, [0, 6, 13]) if dynamic else (11, [0, 11, 11])
    for stance, (tokens, cuts) in ("default", (11, [0, 2, 9])), ("fail_on_recompile", later):
        shapes = (2, tokens, 4, 8), *[(2, tokens, 2, 8)] * 2, (4, tokens, tokens), (4,)
        inputs = [*leaves(*shapes), torch.tensor(cuts)]
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(*(with_gradients(x, inputs) for x in (compiled, function)))


def test_a_causal_bias_and_a_padded_lse_compile():
    def function(q, bias):
        lse = rt.attention(q, q, q, cu_seqlens_q=CUTS, lse_layout="padded")[1]
        return lse, rt.scaled_dot_product_attention(q[:, 1:], q, q, bias)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    inputs, bias = leaves((7, 3, 8)), causal_lower_right(2, 3)
    got, want = (with_gradients(lambda q, f=f: f(q, bias), inputs) for f in (compiled, function))
    torch.testing.assert_close(got, want)


def test_compiled_calls_still_check_their_boundaries():
    compiled = torch.compile(
        rt.flash_attn_varlen_qkvpacked_func, backend="aot_eager", fullgraph=True
    )
    with pytest.raises(ringfold.InvalidArgumentError, match=r"max_seqlen_q is 4.*longest, 5"):
        compiled(torch.ones(7, 3, 1, 8), CUTS, 4)


@pytest.mark.parametrize("backend", [None, *BACKENDS[1:]])
def test_dropout_differs_by_call_and_repeats_under_checkpointing(backend):
    """With v the identity, out holds the weights. dv then shows those of the backward pass."""

    def layer(q, v):
        return rt.flash_attn_func(q, q, v, 0.5) * 2, rt.flash_attn_func(q, q, v, 0.5) * 2

    def function(q, v):
        return checkpoint(layer, q, v, use_reentrant=False)

    run = torch.compile(function, backend=backend, fullgraph=True) if backend else function
    q, v = torch.zeros(1, 16, 1, 16), torch.eye(16)[None, :, None].requires_grad_()
    seen = []
    for seed in 1, None, 1:
        if seed:
            torch.manual_seed(seed)
        first, second = run(q, v)
        (dv,) = torch.autograd.grad([first, second], v, [v.detach()] * 2)
        torch.testing.assert_close(dv, (first + second).transpose(1, 3))
        assert not torch.equal(first, second)
        seen.append(first)
    assert not torch.equal(seen[0], seen[1])
    assert torch.equal(seen[0], seen[2])


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_compiled_function_follows_its_client(client, backend):
    compiled = torch.compile(rt.flash_attn_func, backend=backend, fullgraph=True)
    q = torch.ones(1, 3, 1, 8)
    for _ in range(2):  # The second may have the address in memory that the first had.
        with type(client)(client.address) as other:
            compiled(q, q, q, client=other)
            rt.register(other)
            compiled(q, q, q)
            rt.register(client)
            compiled(q, q, q)
            assert len(other.calls) == 2
        gone = weakref.ref(other)
        del other
        gc.collect()
        assert gone() is None
    assert len(client.calls) == 2


def test_the_graph_of_autograd_keeps_its_client_and_its_progress(server):
    (q,), phases = leaves((1, 3, 1, 8)), {}
    client = ringfold.Client(server.address)
    out, _ = rt.attention(q, q, q, client=client, progress=phases.__setitem__)
    del client
    phases.clear()
    gc.collect()
    out.sum().backward()
    assert "download" in phases


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sinks = torch.nn.Parameter(torch.zeros(2))

    def forward(self, x):
        window = x.shape[1] // 2, 0
        out = rt.attention(x, x, x, sinks=self.sinks, window=window)[0]
        return rt.scaled_dot_product_attention(*[out.transpose(1, 2)] * 3, is_causal=True)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    tokens, layer = torch.export.Dim("tokens", min=4), Layer()
    program = torch.export.export(
        layer, (torch.ones(3, 6, 2, 8),), dynamic_shapes=[{1: tokens}], strict=strict
    )
    inputs = leaves((3, 9, 2, 8))
    want = with_gradients(layer, inputs)
    for module in program.module(), program.run_decompositions().module():
        torch.testing.assert_close(with_gradients(module, inputs), want)


def test_a_program_that_outlives_its_client_says_so(client):
    x = torch.ones(3, 6, 2, 8)
    rt.register(ringfold.Client(client.address))
    module = torch.export.export(Layer(), (x,)).module()
    rt.register(client)
    gc.collect()
    with pytest.raises(ringfold.FailedPreconditionError, match=r"client .* no longer exists"):
        module(x)


LOAD = """
import sys, pytest, torch, ringfold.torch
module, (x, want) = torch.export.load(sys.argv[1]).module(), torch.load(sys.argv[2])
with pytest.raises(ringfold.FailedPreconditionError, match="another process: call .*register"):
    module(x)
ringfold.torch.register(ringfold.Client(sys.argv[3]))
assert torch.equal(module(x), want)
"""


def test_an_exported_program_takes_the_registered_client_of_another_process(server, tmp_path):
    x, files = torch.randn(3, 6, 2, 8), [tmp_path / "layer.pt2", tmp_path / "tensors.pt"]
    torch.export.save(torch.export.export(Layer(), (x,), strict=True), files[0])
    torch.save([x, Layer()(x).detach()], files[1])
    subprocess.run([sys.executable, "-c", LOAD, *files, server.address], check=True, timeout=300)


def loss(q, k, bias):
    out, lse = rt.attention(q, k, k, attn_mask=bias, causal=True)
    return out.sin().sum() + lse.cos().sum()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_grad_and_vmap_of_grad(backend):
    q, k, bias = leaves((2, 5, 3, 2, 8), (2, 5, 1, 8), (3, 5, 5))
    want = [torch.autograd.grad(loss(*x), x) for x in [(q[:, :, i], k, bias[i]) for i in range(3)]]
    grad = torch.func.grad(loss, (0, 1, 2))
    each = torch.vmap(grad, (2, None, 0))
    if backend:
        grad, each = (torch.compile(x, backend=backend, fullgraph=True) for x in (grad, each))
    with torch.no_grad():
        torch.testing.assert_close(grad(q[:, :, 1], k, bias[1]), want[1])
        torch.testing.assert_close(
            each(q, k, bias), [torch.stack(x) for x in zip(*want, strict=True)]
        )


def test_autograd_around_the_transforms():
    inputs = leaves((3, 1, 5, 2, 8), (1, 5, 1, 8), (5, 5))
    want = with_gradients(lambda q, *x: torch.stack([loss(row, *x) for row in q]), inputs)
    for function in loss, lambda *x: torch.func.grad_and_value(loss)(*x)[1]:
        torch.testing.assert_close(
            with_gradients(torch.vmap(function, (0, None, None)), inputs), want
        )
    assert torch.vmap(loss, (0, None, None))(inputs[0][:0], *inputs[1:]).shape == (0,)


def test_jacrev():
    def function(q):
        return rt.flash_attn_func(q, q, q)

    q = torch.randn(1, 3, 1, 2)
    want = torch.autograd.functional.jacobian(function, q)
    torch.testing.assert_close(torch.func.jacrev(function)(q), want)


def test_dropout_follows_the_randomness_of_vmap():
    def function(q):
        return rt.flash_attn_func(q, q, q, 0.5)

    q = torch.randn(1, 9, 2, 8).expand(2, -1, -1, -1, -1)
    assert torch.equal(*torch.vmap(function, randomness="same")(q))
    assert not torch.equal(*torch.vmap(function, randomness="different")(q))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(function)(q)


def test_other_derivatives_are_refused():
    def function(q):
        return rt.flash_attn_func(q, q, q).square().sum()

    q = torch.randn(1, 3, 1, 2)
    with pytest.raises(ringfold.UnsupportedError, match="forward-mode"):
        torch.func.jvp(function, (q,), (q,))
    with pytest.raises(ringfold.UnsupportedError, match="twice"):
        torch.func.grad(lambda x: torch.func.grad(function)(x).sum())(q)


def test_keywords_are_taken_as_the_client_takes_them(client):
    q = torch.randn(2, 5, 2, 8).bfloat16()
    options = {"Attention_Mask": [[1, 1, 0, 1, 1]] * 2, "sinks": np.arange(2.0, dtype=">f8")[::-1]}
    options |= {"causal": np.True_, "window": np.array([2, 0]), "scale": torch.tensor(0.5)}
    options |= {"out_dtype": np.float32, "lse_base": "2", "dropout": 0.1, "seed": np.uint64(2**63)}
    want = tuple(client.attention(q, q, q, **options))
    torch.testing.assert_close(rt.attention(q, q, q, **options), want, rtol=0, atol=0)
    with pytest.raises(TypeError, match="did you mean 'causal'"):
        rt.attention(q, q, q, casual=True)
    with pytest.raises(ringfold.InvalidArgumentError, match="key_mask is given twice"):
        rt.attention(q, q, q, key_mask=q, attention_mask=q)


@pytest.mark.parametrize("name", sorted(_arguments._KEYWORDS))
def test_a_keyword_of_the_wrong_type_is_named(name):
    q = torch.ones(1, 2, 1, 8)
    with pytest.raises(ringfold.InvalidArgumentError, match=f"{name} is"):
        rt.attention(q, q, q, **{name: 1j})
