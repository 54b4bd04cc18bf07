"""Runs the attention of a Diffusers pipeline or model through a client or an engine.

    with ringfold.diffusers.register(pipeline, client):
        image = pipeline(prompt).images[0]

Diffusers' list of backends is closed, and its processors end in PyTorch's
`scaled_dot_product_attention`. So that function is redirected while a registered layer runs, on
the thread that runs it. Gradient checkpointing calls the layer again, and is redirected again.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from diffusers.models.modeling_utils import ModelMixin
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from ringfold import _autograd, _options
from ringfold._errors import InvalidArgumentError, UnsupportedError
from ringfold._ranks import Attender
from ringfold.torch import scaled_dot_product_attention

__all__ = ["Registration", "register"]

# The classes of attention layers that have no processor.
_LAYER_NAME = re.compile(r"(Attention(1d|Block)?|AttnBlock)$")
_DENOISER_NAME = re.compile("transformer|unet|controlnet")


class _Redirect(TorchFunctionMode):
    def __init__(self, client: Attender) -> None:
        super().__init__()
        self.client = client
        self.is_used = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.nn.functional.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        self.is_used = True
        return scaled_dot_product_attention(*args, **(kwargs or {}), client=self.client)


@dataclasses.dataclass
class _Route:
    """Where a layer's attention goes."""

    client: Attender
    # Whether a cache on the layer holds a result of Ringfold's.
    is_cached: bool = False

    def run(self, layer: Module, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        parallel = getattr(getattr(layer, "processor", None), "_parallel_config", None)
        if getattr(parallel, "context_parallel_config", None) is not None:
            raise UnsupportedError(
                f"{type(layer).__name__} uses Diffusers' context parallelism, which computes the "
                "attention itself: load the model without it"
            )
        redirect = _Redirect(self.client)
        with redirect:
            result = call(*args, **kwargs)

        # Diffusers' caches and its skip-layer guidance leave out attention on purpose.
        registry = getattr(layer, "_diffusers_hook", None)
        hooks = [] if registry is None else registry.hooks.values()
        if any(hook._is_stateful for hook in hooks):
            self.is_cached |= redirect.is_used
            if self.is_cached:
                return result
        if redirect.is_used or any(hasattr(hook, "skip_attention_scores") for hook in hooks):
            return result
        raise _bypassed(layer)


def _bypassed(layer: Module) -> UnsupportedError:
    name = type(layer).__name__
    if (processor := getattr(layer, "processor", None)) is None:
        cause = "it computes attention by its own code"
    else:
        cause = (
            f"its processor is {type(processor).__name__}. Use the native attention backend, "
            "without slicing or xFormers"
        )
    return UnsupportedError(
        f"{name} would bypass Ringfold, as it does not call scaled_dot_product_attention: {cause}"
    )


@functools.cache
def _routed(original: Any) -> Any:
    """A subclass that follows the layer's `_ringfold_route`.

    A wrapper of `forward` would be lost when Diffusers or Accelerate removes a hook of its own, and
    a forward hook is not told of a KeyboardInterrupt.
    """

    class Routed(original):  # type: ignore[misc]
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if (route := self._ringfold_route) is None:
                return super().__call__(*args, **kwargs)
            return route.run(self, super().__call__, *args, **kwargs)

        def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
            """A copy or a pickle is an ordinary layer."""
            state = original.__getstate__(self).copy()
            del state["_ringfold_route"]
            return object.__new__, (original,), state

    Routed.__name__ = Routed.__qualname__ = original.__name__  # Diffusers goes by these names.
    return Routed


def _layers(module: Module) -> Iterator[Module]:
    """The modules with a processor, and the innermost ones that are named as attention."""
    processor = getattr(module, "processor", None)
    inner = [x for child in module.children() if child is not processor for x in _layers(child)]
    if processor is not None or (not inner and _LAYER_NAME.search(type(module).__name__)):
        yield module
    yield from inner


def _models(target: Any) -> dict[str, Module]:
    if isinstance(target, Module):
        return {type(target).__name__: target}
    if not isinstance(components := getattr(target, "components", None), dict):
        raise _options.invalid("pipeline", type(target), "a Diffusers pipeline or a model")
    models = {
        name: model
        for name, model in components.items()
        if isinstance(model, Module) and _DENOISER_NAME.search(name)
    }
    if not models:
        others = [name for name, model in components.items() if isinstance(model, ModelMixin)]
        raise UnsupportedError(
            f"{type(target).__name__} has no transformer, UNet or ControlNet: "
            f"register the models that you want, among {others}"
        )
    return models


class Registration:
    """What `register` returns. The end of its `with` block calls `remove`."""

    def __init__(self, layers: set[Any], client: Attender) -> None:
        self._layers = {layer: type(layer) for layer in layers}
        for layer in layers:
            if not hasattr(layer, "_ringfold_route"):
                layer.__class__ = _routed(layer.__class__)
            layer._ringfold_route = _Route(client)

    def remove(self) -> None:
        """Gives the layers their own attention back. A second call does nothing."""
        while self._layers:
            layer, original = self._layers.popitem()
            if type(layer).__bases__ == (original,):
                layer.__class__ = original
                del layer._ringfold_route
            else:  # Another library, such as FSDP2, has made a subclass of ours.
                layer._ringfold_route = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def register(pipeline: Any, client: Attender) -> Registration:
    """Sends attention to `client` until the result's `remove()`, or the end of its `with` block.

    Args:
        pipeline: one model, or a pipeline, which stands for its transformers, UNets and
            ControlNets. Its text encoders and its VAE keep their own attention.
        client: a client, or an engine of one rank.

    A layer that turns out to compute attention by other means raises `UnsupportedError` when it is
    called.
    """
    client = _autograd.blocking(client)
    if (world := getattr(client, "world", 1)) > 1:
        raise UnsupportedError(
            f"the group has {world} ranks, each of which must hold its own part of the tokens, "
            "but a Diffusers model holds them all: use an engine or a client without group="
        )
    layers: set[Module] = set()
    for name, model in _models(pipeline).items():
        if not (found := set(_layers(model))):
            raise UnsupportedError(f"{name} has no attention layer that Ringfold recognises")
        if any(getattr(layer, "_ringfold_route", None) is not None for layer in found):
            raise InvalidArgumentError(f"{name} is already registered: remove() that first")
        layers |= found
    return Registration(layers, client)
