"""Ringfold as an attention implementation of Hugging Face Transformers.

    ringfold.transformers.register(engine)  # Or a client.
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="ringfold")

With a group, each rank runs the model on its own tokens:

    batch = ringfold.transformers.shard_batch(engine, input_ids=ids, labels=ids)
    model(**batch).loss.backward()

The model must use Transformers' attention interface, as most do. Any other is refused.
"""

import functools
from typing import TYPE_CHECKING, Any

from transformers import AttentionInterface, AttentionMaskInterface

from ringfold import _autograd, _batches, _layers, _masks, _models, _registration
from ringfold._cache import ContextCache
from ringfold._options import Order, Strategy
from ringfold._ranks import Attender

__all__ = ["ContextCache", "Trainer", "register", "shard_batch"]


def register(
    client: Attender, *, group: Any = None, order: Order | None = None, strategy: Strategy = "auto"
) -> None:
    """Makes `attn_implementation="ringfold"` compute attention through an engine or a client.

    A client with a `group` is one rank, as an engine with one is. Then all ranks must make this
    call, and `order` is "contiguous" (default) or "zigzag". A later call takes the place of this
    one, for models that are already loaded too.
    """
    attender = _registration.register(_autograd.blocking(client), group, order)
    AttentionInterface.register("ringfold", functools.partial(_layers.forward, attender, strategy))
    AttentionMaskInterface.register("ringfold", _masks.make_mask)
    _models.guard_models()


def shard_batch(client: Attender, /, *, group: Any = None, **inputs: Any) -> dict[str, Any]:
    """This rank's part of a batch, as keywords for the model. All ranks give the same whole batch.

    Summed over the ranks, the model's loss and gradients are then those of the whole batch.
    `client` and `group` are as they were registered. With one rank, the batch stays as it is.
    """
    rank = _registration.rank_of(_autograd.blocking(client), group)
    return inputs if rank is None else _batches.cut(rank, inputs)


if TYPE_CHECKING:
    from ringfold._trainer import Trainer
else:

    def __getattr__(name):
        if name != "Trainer":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ringfold._trainer import Trainer  # Transformers' own takes seconds to import.

        return Trainer
