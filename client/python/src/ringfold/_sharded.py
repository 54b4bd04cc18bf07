"""Runs a model's `forward` on one rank's shard of a batch, or refuses to.

The models' classes are wrapped. A hook would miss the callers of `forward` itself, such as PEFT.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers import GenerationMixin, PreTrainedModel

from ringfold import _probe
from ringfold._batches import KEYWORD, PER_TOKEN, Shard
from ringfold._errors import InvalidArgumentError, UnsupportedError

NO_GENERATION = "generate does not work on shards: register an engine or a client without a group"
_CACHES = ("cache", "past_key_values", "cache_params", "use_cache")


class Admitted:
    """A shard that the outermost model has accepted."""

    def __init__(self, shard: Shard, has_filler: bool) -> None:
        self.shard = shard
        # The model has one more token at the end, which attention and the results leave out.
        self.has_filler = has_filler


def _check_inputs(shard: Shard, given: dict[str, Any]) -> None:
    for name, x in given.items():
        if x is None or x is False:
            continue
        if name in _CACHES:
            raise UnsupportedError(f"it is given {name}, but a shard has no cache")
        if name == "logits_to_keep" and (isinstance(x, Tensor) or x != 0):
            raise UnsupportedError("logits_to_keep would count in each rank's own tokens")
        if isinstance(x, Tensor) and name not in PER_TOKEN and name != "num_items_in_batch":
            raise UnsupportedError(f"it is given {name}, which shard_batch has not cut")
        if name in PER_TOKEN and (x.ndim < 2 or x.shape[1] != len(shard.indices)):
            raise InvalidArgumentError(
                f"{name} has shape {list(x.shape)}; expected this rank's {len(shard.indices)} "
                "tokens, from shard_batch"
            )
    needed = ["attention_mask", "position_ids"]
    if given.get("labels") is not None:
        needed += ["shift_labels", "num_items_in_batch"]
    for name in needed:
        if given.get(name) is None:
            raise InvalidArgumentError(f"{name} is missing; expected all that shard_batch returned")


def _check_traits(traits: _probe.Traits, shard: Shard, given: dict[str, Any]) -> None:
    if traits.refusal:
        raise UnsupportedError(traits.refusal)
    counts = traits.counts_from_zero if shard.padding is None else traits.counts_padding
    if not shard.has_positions and not counts:
        raise UnsupportedError(
            "its own positions for this batch are not 0, 1, 2, ...: give shard_batch position_ids"
        )
    if shard.needs_restarts and (not traits.separates_packed or given.get("is_causal") is False):
        raise UnsupportedError(
            "it does not separate sequences by position_ids: give shard_batch cu_seq_lens_q to "
            "separate them, or an attention_mask to keep one"
        )
    if given.get("labels") is not None and traits.loss == "other":
        raise UnsupportedError(
            "its loss is not the cross-entropy of each token's logits: leave out labels, and "
            "compute the loss from the logits"
        )


def _with_filler(shard: Shard, given: dict[str, Any]) -> dict[str, Any]:
    """Adds a token with the batch's largest position."""
    longer = {
        name: torch.cat([x, x.new_full((len(x), 1, *x.shape[2:]), PER_TOKEN[name])], 1)
        for name, x in given.items()
        if name in PER_TOKEN and x is not None
    }
    longer["position_ids"][:, -1] = shard.positions.max()
    return given | longer


def _loss(kind: _probe.Loss, shard: Shard, logits: Tensor, given: dict[str, Any]) -> Tensor:
    """This rank's part of the loss, for a model that would average over its own tokens."""
    labels, items = given["shift_labels"], given["num_items_in_batch"]
    if kind == "unshifted":
        assert shard.labels is not None
        # shard_batch counted shifted labels. Any other count is the caller's, over several batches.
        labels = given["labels"]
        items = torch.where(shard.shifted_labels == items, shard.labels, items)
    total = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), labels.flatten().to(logits.device), reduction="sum"
    )
    return total / torch.as_tensor(items, device=total.device)


def _run(forward: Callable[..., Any], model: Any, given: dict[str, Any]) -> Any:
    shard: Shard = given[KEYWORD]
    if model.config._attn_implementation != "ringfold":
        raise UnsupportedError('it needs attn_implementation="ringfold"')
    _check_inputs(shard, given)
    traits = _probe.traits(model, given["position_ids"].device)
    _check_traits(traits, shard, given)

    batch, tokens = given["attention_mask"].shape
    has_filler = tokens == 0 or traits.reads_largest_position  # Models cannot reshape no tokens.
    inputs = _with_filler(shard, given) if has_filler else dict(given)
    inputs |= {KEYWORD: Admitted(shard, has_filler), "use_cache": False, "return_dict": True}
    replaces_loss = given.get("labels") is not None and traits.loss in ("shifted", "unshifted")
    if replaces_loss:
        del inputs["labels"]
    output = forward(model, **inputs)

    _probe.check_outputs(output, batch, tokens + has_filler)
    results = dict(output.items())
    if has_filler:
        results = tree_map(lambda x: x[:, :-1] if getattr(x, "ndim", 0) > 1 else x, results)
    if replaces_loss:
        results["loss"] = _loss(traits.loss, shard, results["logits"], given)
    if has_filler or replaces_loss:
        output = type(output)(**results)
    wants_dict = given.get("return_dict")
    return output if (model.config.return_dict if wants_dict is None else wants_dict) else output[:]


def _taking_shards(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def sharded(self: Any, *arguments: Any, **given: Any) -> Any:
        if not isinstance(given.get(KEYWORD), Shard):
            return forward(self, *arguments, **given)
        if arguments:
            raise InvalidArgumentError("a shard's inputs must be keywords, as in model(**batch)")
        try:
            return _run(forward, self, given)
        except UnsupportedError as error:
            raise UnsupportedError(f"{type(self).__name__} cannot be sharded: {error}") from None

    sharded.takes_shards = sharded  # type: ignore[attr-defined]
    return sharded


def wrap(cls: type[PreTrainedModel]) -> None:
    """Makes a class of models take shards. Other calls pass through unchanged."""
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    forward = vars(owner)["forward"]
    # functools.wraps copies the attribute to any further wrapper, so it names the function.
    if owner not in PreTrainedModel.__mro__ and getattr(forward, "takes_shards", 0) is not forward:
        owner.forward = _taking_shards(forward)  # type: ignore[attr-defined]


def wrap_existing(cls: type[PreTrainedModel] = PreTrainedModel) -> None:
    for subclass in cls.__subclasses__():
        wrap(subclass)
        wrap_existing(subclass)


def guard_generate() -> None:
    generate = GenerationMixin.generate

    @functools.wraps(generate)
    def unsharded(*arguments: Any, **given: Any) -> Any:
        if KEYWORD in given:
            raise UnsupportedError(NO_GENERATION)
        return generate(*arguments, **given)

    GenerationMixin.generate = unsharded  # type: ignore[method-assign]
