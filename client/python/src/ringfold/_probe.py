"""Finds out whether a model gives the right result when it sees only some of the tokens.

That holds if, outside attention, each token is treated alone and placed only by its position id.
So the model runs a few times on a short made-up sequence, with an attention that mixes nothing:

- One token is made NaN. If any other becomes NaN, a layer mixes tokens, whatever its weights are.
- Every operation is followed, to see whether a token's index in the tensor reaches a result.
- Further runs show the model's default positions, whether it separates packed sequences, and which
  loss it computes.

Nothing here depends on the batch. Under FSDP a run is collective, so all ranks must make the same.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils._pytree import tree_leaves

from ringfold._batches import IGNORED, KEYWORD
from ringfold._errors import UnsupportedError
from ringfold._origins import Origins

TOKENS = 37  # A prime, so that no other axis is likely to have this size.
_MARKED = TOKENS // 2

Loss = Literal["summed", "shifted", "unshifted", "absent", "other"]


class Traits(NamedTuple):
    refusal: str = ""  # Why the model cannot be sharded at all.
    counts_from_zero: bool = False  # Without position_ids, it takes 0, 1, 2, ...
    counts_padding: bool = False  # It does so in a padded row too.
    separates_packed: bool = False  # A sequence starts where position_ids start again.
    reads_largest_position: bool = False  # As dynamic RoPE does.
    # "summed" takes shift_labels and num_items_in_batch. The next two are cross-entropies that
    # ignore one of those.
    loss: Loss = "absent"


class Call(NamedTuple):
    layer: torch.nn.Module
    qkv: tuple[Tensor, Tensor, Tensor]  # [B,S,H,D] each.
    rules: Mapping[str, Any]


class Probe:
    """One run of the model. It takes the place of a shard, and records the calls of attention."""

    def __init__(self, model: Any, inputs: Mapping[str, Any]) -> None:
        self.calls: list[Call] = []
        device = inputs["input_ids"].device
        devices = [] if device.type == "cpu" else [device]
        # Every run drops the same values, and the program's own random numbers do not change.
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            self.output = model.forward(
                **inputs, use_cache=False, return_dict=True, **{KEYWORD: self}
            )

    def attend(self, call: Call) -> Tensor:
        q, k, v = call.qkv
        if q.shape[:2] != (1, TOKENS) or k.shape[:2] != (1, TOKENS):
            raise UnsupportedError(
                f"{type(call.layer).__name__} has {q.shape[1]} queries and {k.shape[1]} keys for "
                f"{TOKENS} tokens, but sharding needs one of each for every token"
            )
        self.calls.append(call)
        return v.repeat_interleave(q.shape[2] // v.shape[2], dim=2)

    def tensors(self) -> list[Tensor]:
        """All that went to attention or came from the model, each with its tokens on axis 1."""
        leaves = tree_leaves([[call.qkv for call in self.calls], dict(self.output)])
        return [x for x in leaves if isinstance(x, Tensor)]


def check_outputs(output: Mapping[str, Any], batch: int, tokens: int) -> None:
    for name, value in output.items():
        for x in tree_leaves(value):
            if name != "loss" and isinstance(x, Tensor) and x.shape[:2] != (batch, tokens):
                hint = ": turn off output_router_logits" if "router_logits" in output else ""
                raise UnsupportedError(
                    f"its output {name} is not one value for each token, so it would be that of "
                    f"one rank's tokens alone{hint}"
                )


def has_temperature(layer: torch.nn.Module) -> bool:
    """Whether it scales each query by its index as Llama 4 does, which sharding corrects."""
    return type(layer).__name__ == "Llama4TextAttention" and bool(
        layer.attn_temperature_tuning and not layer.use_rope
    )


def _others(x: Tensor, axis: int = 1) -> Tensor:
    return torch.cat([x.narrow(axis, 0, _MARKED), x.narrow(axis, _MARKED + 1, _MARKED)], axis)


def _same(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= torch.finfo(first.dtype).eps * first.abs().max())


def _has_spread(tree: object) -> bool:
    # Not subclasses: to read a mask would build it.
    tensors = [x for x in tree_leaves(tree) if type(x) is Tensor and x.ndim > 2]
    return any(
        _others(x, x.shape.index(TOKENS)).isnan().any() for x in tensors if TOKENS in x.shape
    )


@contextlib.contextmanager
def _blaming(model: torch.nn.Module) -> Iterator[list[str]]:
    """Gives the modules that were running when other tokens were seen to be NaN, earliest first."""
    running, blamed = [type(model).__name__], []

    def enter(module: object, arguments: object) -> None:
        blamed.extend(running[-1:] if _has_spread(arguments) else [])
        running.append(type(module).__name__)

    def leave(module: object, arguments: object, result: object) -> None:
        blamed.extend(running[-1:] if _has_spread(result) else [])
        running.pop()

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        yield blamed


def _check_mixing(model: Any, inputs: Mapping[str, Tensor], plain: Probe) -> None:
    """Changes all that one token has, and refuses the model if another token notices."""

    def poison(module: object, arguments: object, embedded: Tensor) -> Tensor:
        return embedded.index_fill(1, torch.tensor([_MARKED], device=embedded.device), torch.nan)

    changed = {name: x.clone() for name, x in inputs.items()}
    changed["input_ids"][0, _MARKED] = inputs["input_ids"][0, _MARKED - 1]
    changed["attention_mask"][0, _MARKED] = changed["position_ids"][0, _MARKED] = 0
    with model.get_input_embeddings().register_forward_hook(poison), _blaming(model) as culprits:
        marked = Probe(model, changed)
    if not marked.calls or not marked.calls[0].qkv[2].isnan().any():
        raise UnsupportedError("its input embeddings do not lead to its attention")
    if any(_others(x).isnan().any() for x in marked.tensors()):
        culprit = culprits[0] if culprits else "a layer"
        raise UnsupportedError(f"{culprit} mixes tokens outside attention")
    # Integers have no NaN. Later layers are not compared, since experts round by their load.
    before, after = (map(_others, run.calls[0].qkv) for run in (plain, marked))
    if not all(map(_same, before, after)):
        raise UnsupportedError("its embedding of a token mixes in other tokens, outside attention")


def _check_indices(run: Probe, origins: Origins) -> None:
    for layer, (q, k, v), _ in run.calls:
        if any(map(origins.is_index, (k, v) if has_temperature(layer) else (q, k, v))):
            raise UnsupportedError(
                f"the input of {type(layer).__name__} depends on a token's index in the tensor, "
                "and not only on position_ids"
            )
    if any(origins.is_index(x) for x in tree_leaves(dict(run.output))):
        raise UnsupportedError("its output depends on a token's index in the tensor")


def _counts_from_zero(model: Any, inputs: Mapping[str, Tensor], given: Probe) -> bool:
    default = Probe(model, {name: x for name, x in inputs.items() if name != "position_ids"})
    return all(map(_same, given.tensors(), default.tensors()))


def _loss(model: Any, inputs: Mapping[str, Tensor], logits: Tensor | None) -> Loss:
    if logits is None:
        return "absent"
    # The likeliest and the least likely label set the candidates far apart.
    labels, shift_labels = torch.full((2, TOKENS), IGNORED, device=logits.device)
    labels[0], labels[1], shift_labels[2] = logits[0, 0].argmax(), logits[0, 0].argmin(), 0
    count = torch.tensor(7, device=logits.device)
    given = {"labels": labels[None], "shift_labels": shift_labels[None]}
    output = Probe(model, {**inputs, **given, "num_items_in_batch": count}).output
    if (loss := output.get("loss")) is None:
        return "absent"
    scores = output.get("logits", logits)[0].float()  # A fused loss gives no logits.

    def total(targets: Tensor) -> Tensor:
        return cross_entropy(scores, targets, reduction="sum")

    shifted = torch.nn.functional.pad(labels, (-1, 1), value=IGNORED)
    candidates: list[tuple[Tensor, Loss]] = [
        (total(shift_labels) / count, "summed"),
        (total(shift_labels), "shifted"),
        *((total(shifted) / items, "shifted") for items in (1, count)),
        *((total(labels) / items, "unshifted") for items in (2, count)),
    ]
    error, kind = min((float((x / loss - 1).abs().max()), kind) for x, kind in candidates)
    return kind if error <= max(1e-5, 2 * torch.finfo(loss.dtype).eps) else "other"


def _examine(model: Any, device: torch.device) -> Traits:
    for module in model.modules():
        if module.training and getattr(module, "layerdrop", 0):
            raise UnsupportedError("with layerdrop, each rank would skip other layers")
    config = model.config.get_text_config()
    positions = torch.arange(TOKENS, device=device)[None]
    ids = (positions + 10) % config.vocab_size
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions}
    with Origins(inputs.values(), TOKENS) as origins:
        plain = Probe(model, inputs)
    check_outputs(plain.output, 1, TOKENS)
    _check_mixing(model, inputs, plain)
    _check_indices(plain, origins)

    real = (positions >= 3) & (positions < TOKENS - 3)
    pad = (getattr(config, "pad_token_id", None) or 0) % config.vocab_size
    hidden = inputs | {"attention_mask": real.long()}
    padded = hidden | {"input_ids": ids.where(real, pad)}
    masked = Probe(model, padded)
    for layer, _, rules in masked.calls:
        if (mask := rules.get("key_mask")) is None or not torch.equal(mask.bool(), real):
            raise UnsupportedError(f"{type(layer).__name__} is not given the attention_mask")
    packed = Probe(model, {"input_ids": ids, "position_ids": positions % _MARKED})
    documents = [call.rules.get("position_ids") for call in packed.calls]
    return Traits(
        counts_from_zero=_counts_from_zero(model, inputs, plain),
        counts_padding=_counts_from_zero(model, padded, masked),
        separates_packed=all(x is not None and x.diff()[0, _MARKED - 1] != 1 for x in documents),
        reads_largest_position=origins.took_maximum,
        # Its labels are on padding, to show a loss that reads the mask.
        loss=_loss(model, hidden, plain.output.get("logits")),
    )


@contextlib.contextmanager
def _leaving_no_trace(model: torch.nn.Module) -> Iterator[None]:
    """Restores the buffers: a NaN would ruin running statistics, and dynamic RoPE would grow."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    states = [(x, dict(x._buffers), dict(vars(x))) for x in model.modules() if x._buffers]
    try:
        with torch.no_grad():
            yield
    finally:
        for buffer, values in saved:
            buffer.data.copy_(values)
        for module, buffers, attributes in states:
            if any(module._buffers.get(name) is not x for name, x in buffers.items()):
                vars(module).clear()  # Its other attributes describe the new buffers.
                vars(module).update(attributes)
                module._buffers.update(buffers)
        torch.clear_autocast_cache()  # It may hold weights that were cast without gradients.


_known: weakref.WeakKeyDictionary[Any, dict[object, Traits]] = weakref.WeakKeyDictionary()


def traits(model: Any, device: torch.device) -> Traits:
    """Runs the probe, once for each mode of a model and again if its layers change."""
    known = _known.setdefault(model, {})
    layers = tuple((type(module), module.training) for module in model.modules())
    if layers in known:
        return known[layers]
    try:
        # Layers that are compiled one by one must not be compiled for these runs.
        tracing = torch.compiler.is_compiling()
        eagerly = contextlib.nullcontext() if tracing else torch.compiler.set_stance("force_eager")
        with eagerly, _leaving_no_trace(model):
            known[layers] = _examine(model, device)
    except UnsupportedError as error:
        return Traits(refusal=str(error))
    except Exception as error:
        return Traits(refusal=f"a trial on {TOKENS} tokens raised {type(error).__name__}: {error}")
    return known[layers]


torch.compiler.assume_constant_result(traits)  # Dynamo calls it while tracing.
