"""The operators of `torch.ops.ringfold`, and their rules for tracing, autograd and `vmap`.

`attention` and `attention_backward` are pure, so a compiler may drop, merge or move them.
`collective_attention` and `collective_attention_backward` do the same for a call that several
processes make together. They are ordered effects: every process runs each one, in program order.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from ringfold import _arguments, _handles, _passes
from ringfold._errors import InvalidArgumentError, UnsupportedError

Tensors = tuple[Tensor, ...]

_library = torch.library.Library("ringfold", "DEF")
_FORWARD = f"(Tensor q, Tensor k, Tensor v, {_arguments.SCHEMA}) -> (Tensor, Tensor)"
# The results are dq, dk, dv, dmask and dsinks. The last two are empty unless they are wanted.
_BACKWARD = (
    "(Tensor? dout, Tensor? dlse, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, "
    f"{_arguments.SCHEMA}, bool wants_dmask=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *others: Tensor | None, **given: Any) -> Tensors:
    _arguments.check_axes("3 or 4 axes", range(3, 5), q=q, k=k, v=v)
    *batch, tokens, heads, _ = q.shape
    if given.get("layout") == "bhsd":
        tokens, heads = heads, tokens
    rows: list[Any] = (
        [*batch, tokens, heads] if given.get("lse_layout") == "bsh" else [*batch, heads, tokens]
    )
    if given.get("lse_layout") == "padded":
        if batch:
            raise InvalidArgumentError("lse_layout is padded; expected that only for packed input")
        cuts = dict(zip(_arguments.TENSORS, others, strict=False)).get("cu_seqlens_q")
        rows = [1, heads, tokens]
        if cuts is not None:
            rows = [cuts.shape[0] - 1, heads, torch.library.get_ctx().new_dynamic_size()]
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=given.get("out_dtype"))
    return out, q.new_empty(rows, dtype=torch.float32)


def _fake_backward(*tensors: Any, wants_dmask: bool = False, **given: Any) -> Tensors:
    q, k, v, mask, sinks = (*tensors, None, None)[4:9]
    optional = mask if wants_dmask else None, sinks
    return tuple(
        q.new_empty(0) if x is None else x.new_empty(x.shape) for x in (q, k, v, *optional)
    )


def _batched(operator: Any, info: Any, axes: Any, *tensors: Any, **given: Any) -> Any:
    """The rule for `vmap`: a call for each element, which may have its own masks and seed."""
    inputs = [
        x if axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes, strict=True)
    ]
    if info.batch_size == 0:  # One element of zeros gives the shapes.
        inputs = [
            x if axis is None else torch.cat([x, x.new_zeros(1, *x.shape[1:])])
            for x, axis in zip(inputs, axes, strict=True)
        ]
    calls = [
        operator(
            *(x if axis is None else x[i] for x, axis in zip(inputs, axes, strict=True)), **given
        )
        for i in range(max(info.batch_size, 1))
    ]
    results = tuple(torch.stack(parts)[: info.batch_size] for parts in zip(*calls, strict=True))
    return results, (0,) * len(results)


@contextlib.contextmanager
def _outer_transforms_record() -> Iterator[None]:
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        yield


class _Node(torch.autograd.function._SingleLevelFunction):
    """What records an operator in the graph, for one level of `torch.func` at a time.

    `torch.library.register_autograd` makes a plain `autograd.Function`, which `torch.func` refuses.
    """

    @staticmethod
    def run(operator: Any, keys: Any, tensors: Any, given: dict[str, Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            if not torch._C._are_functorch_transforms_active():
                return operator.redispatch(keys, *tensors, **given)
            with _outer_transforms_record():
                return operator.redispatch(keys, *tensors, **given)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise UnsupportedError("attention has no forward-mode derivative: use reverse mode")


class _Attention(_Node):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, Any, dict[str, Any]], *tensors: Any) -> Any:
        ctx.operator, keys, ctx.given = call
        results = _Node.run(ctx.operator, keys, tensors, ctx.given)
        ctx.kept_alive = _handles.objects(ctx.given)
        ctx.save_for_backward(*results, *tensors)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        needed = ctx.needs_input_grad[1:]
        # This raises only now, since a model may run with grad enabled and never ask.
        for name, is_needed in zip(_arguments.TENSORS[2:], needed[5:], strict=False):
            if is_needed:
                raise UnsupportedError(
                    f"{name} requires grad, but Ringfold has gradients only for q, k, v, "
                    "attn_mask and sinks: detach it"
                )
        operator = _BACKWARD_OF[ctx.operator]
        results = operator(
            *gradients, *ctx.saved_tensors, **ctx.given, wants_dmask=any(needed[3:4])
        )
        return None, *(results[i] if is_needed else None for i, is_needed in enumerate(needed))


class _AttentionGradients(_Node):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, Any, dict[str, Any]], *tensors: Any) -> Any:
        operator, keys, given = call
        return _Node.run(operator, keys, tensors, given)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise UnsupportedError("attention cannot be differentiated twice")


def _autograd_kernel(node: Any, operator: Any, keys: Any, *tensors: Any, **given: Any) -> Any:
    keys &= torch._C._after_autograd_keyset
    has_tangents = forward_ad._current_level >= 0
    if not (has_tangents or (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors))):
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys, *tensors, **given)
    if not torch._C._are_functorch_transforms_active():
        return node.apply((operator, keys, given), *tensors)
    with enable_single_level_autograd_function():
        return node.apply((operator, keys, given), *tensors)


def _never_recomputed(kernel: Callable[..., Any], *arguments: Any, **given: Any) -> Any:
    """Makes a compiled activation checkpoint save the results: PyTorch cannot repeat an effect."""
    if (mode := get_proxy_mode()) is None:
        return kernel(*arguments, **given)
    nodes = mode.tracer.graph.nodes
    before = len(nodes)
    results = kernel(*arguments, **given)
    for node in itertools.islice(reversed(nodes), len(nodes) - before):
        if "recompute" in node.meta:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return results


def _define(name: str, schema: str, run: Callable[..., Tensors], fake: Any, node: Any) -> Any:
    is_collective = name.startswith("collective")
    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe])
    operator = getattr(torch.ops.ringfold, name).default

    def kernel(*tensors: Any, **given: Any) -> Tensors:
        plain = [x.detach() if x is not None and x.requires_grad else x for x in tensors]
        return run(is_collective, *plain, **given)

    _library.impl(name, torch.compiler.disable(kernel), "CompositeExplicitAutograd")
    autograd = functools.partial(_autograd_kernel, node, operator)
    if is_collective:
        _register_effectful_op(operator, _EffectType.ORDERED)
        autograd = functools.partial(_never_recomputed, autograd)
    _library.impl(name, torch.compiler.disable(autograd), "Autograd", with_keyset=True)
    torch.library.register_fake(operator, fake, lib=_library)
    torch.library.register_vmap(operator, functools.partial(_batched, operator), lib=_library)
    return operator


attention, collective_attention = (
    _define(name, _FORWARD, _passes.forward, _fake_forward, _Attention)
    for name in ("attention", "collective_attention")
)
_BACKWARD_OF = {
    operator: _define(
        f"{operator._opname}_backward",
        _BACKWARD,
        _passes.backward,
        _fake_backward,
        _AttentionGradients,
    )
    for operator in (attention, collective_attention)
}
