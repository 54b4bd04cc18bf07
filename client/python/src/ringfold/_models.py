"""Refuses the Transformers models, and their keywords, that would silently bypass Ringfold.

Transformers lets any model name any registered attention, and a model takes any keyword, whether
or not it passes it on. The attention function cannot see either, so each model gets a hook.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from transformers import AttentionInterface, GenerationMixin, PreTrainedModel

from ringfold import _cache, _sharded
from ringfold._errors import UnsupportedError
from ringfold._options import RankOptions, StepOptions

_OPTIONS = {*RankOptions.__annotations__, *StepOptions.__annotations__}
# Transformers' attention functions take these too, with the same meaning.
_HONOURED = {"attention_mask", "position_ids", "softcap", "dropout"}

_SPARSE = "indices", "block_indices"

# Most of a model's keywords are not meant for attention. These are, and each has its reason.
_UNSUPPORTED = {
    **dict.fromkeys(
        (_OPTIONS - _HONOURED - {"label"}) | {"group"},
        "takes that keyword only in its own calls, such as ringfold.torch.attention",
    ),
    **dict.fromkeys(
        ("client", "engine", "strategy"), "takes that only in ringfold.transformers.register"
    ),
    **dict.fromkeys(
        ("softmax_scale", "dropout_p", "window_size", "use_top_left_mask"),
        "takes that setting from the model's config",
    ),
    **dict.fromkeys(
        ("score_mod", "mask_mod", "kernel_options"), "takes no options of FlexAttention"
    ),
    **dict.fromkeys(
        ("output_attentions", "head_mask", "return_attn_probs"), "never forms the attention weights"
    ),
    **dict.fromkeys(
        _SPARSE, "takes a layer's choice of keys only beside the mask that it makes of them"
    ),
    **dict.fromkeys(
        ("block_table", "read_index", "write_index", "k_cache", "v_cache"), "takes no paged keys"
    ),
    "sinks": "takes one sink for each head, as s_aux",
}
_OFF_IF_FALSE = {"output_attentions", "return_attn_probs", "use_top_left_mask", "timeline"}
# A layer may pass this beside a mask that says the same. A caller's would not be in the mask.
_UNSUPPORTED_FROM_CALLERS = _UNSUPPORTED | {
    "sliding_window": "takes that setting from the model's config"
}


def _unsupported(given: Mapping[str, Any], reasons: Mapping[str, str]) -> list[str]:
    return [
        name
        for name, value in given.items()
        if value is not None
        and name.lower() in reasons
        and not (value is False and name in _OFF_IF_FALSE)
    ]


def check_layer_keywords(layer: torch.nn.Module, mask: object, given: Mapping[str, Any]) -> None:
    """Refuses the keywords of the attention function that it would ignore."""
    for name in _unsupported(given, _UNSUPPORTED):
        # As for `sdpa`, a sparse layer's choice of keys also comes as a dense mask.
        if name in _SPARSE and isinstance(mask, torch.Tensor) and mask.ndim == 4:
            continue
        raise UnsupportedError(
            f"{type(layer).__name__} passes {name}, but Ringfold {_UNSUPPORTED[name.lower()]}"
        )


def _reach_interface(candidates: Iterable[Any], seen: set[object]) -> bool:
    """Whether any is a function that names the attention interface, or calls one that does."""
    for candidate in candidates:
        function = inspect.unwrap(candidate) if inspect.isfunction(candidate) else None
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        names = function.__code__.co_names
        used = [function.__globals__.get(name) for name in names]
        if (
            {"ALL_ATTENTION_FUNCTIONS", "AttentionInterface", "get_interface"}.intersection(names)
            or any(isinstance(x, AttentionInterface) for x in used)
            or _reach_interface(used, seen)
        ):
            return True
    return False


def _uses_interface(model: torch.nn.Module) -> bool:
    """Whether a method of any of its modules does. PreTrainedModel's own only check the name."""
    classes = {base for module in model.modules() for base in type(module).__mro__}
    classes -= set(PreTrainedModel.__mro__)
    return _reach_interface((x for cls in classes for x in vars(cls).values()), set())


def _names_ringfold(module: torch.nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and module.config._attn_implementation == "ringfold"


def _check_call(model: Any, arguments: object, given: dict[str, Any]) -> None:
    """The hook that runs before a model's `forward`. It may change the keywords."""
    if not _names_ringfold(model):
        return
    if model._bypasses_ringfold and not _cache.is_among(given):
        raise UnsupportedError(
            f"{type(model).__name__} does not use Transformers' attention interface, and is given "
            "no ContextCache, so it would never call Ringfold: load it without "
            'attn_implementation="ringfold"'
        )
    for name in _unsupported(given, _UNSUPPORTED_FROM_CALLERS):
        if name not in inspect.signature(model.forward).parameters:  # Else it is the model's own.
            raise UnsupportedError(
                f"{type(model).__name__} is given {name}, but Ringfold "
                + _UNSUPPORTED_FROM_CALLERS[name.lower()]
            )
    _cache.before_forward(model, given)


def _guard(model: PreTrainedModel) -> None:
    """Hooks the model and the models in it. Those were built first, so the outermost decides."""
    parts: list[Any] = [module for module in model.modules() if _names_ringfold(module)]
    bypasses = bool(parts) and not any(map(_uses_interface, parts))
    for part in parts:
        if not hasattr(part, "_bypasses_ringfold"):
            part.register_forward_pre_hook(_check_call, with_kwargs=True)
            part.register_forward_hook(_cache.after_forward, with_kwargs=True)
        elif part._bypasses_ringfold and not bypasses and _has_attention(part):
            warnings.warn(
                f"{type(part).__name__}, a part of {type(model).__name__}, does not use "
                "Transformers' attention interface, so it computes its attention without Ringfold",
                stacklevel=3,
            )
        part._bypasses_ringfold = bypasses


def _has_attention(model: torch.nn.Module) -> bool:
    return any("Attention" in type(module).__name__ for module in model.modules())


def _then_guard(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> Any:
        result = method(model, *arguments, **keywords)
        _guard(model)
        _sharded.wrap(type(model))
        return result

    return guarded


def _checking_cache(generate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(generate)
    def checked(model: Any, *arguments: Any, **given: Any) -> Any:
        if getattr(model, "_bypasses_ringfold", False):
            _cache.check_is_taken(model, given)
        return generate(model, *arguments, **given)

    return checked


def _build_eager(table: Mapping[str, Any], *arguments: Any, **keywords: Any) -> Any:
    warnings.warn(
        f"{table['eager'].__name__} does not use Transformers' attention interface, so it computes "
        "its attention without Ringfold",
        stacklevel=2,
    )
    return table["eager"](*arguments, **keywords)


def _then_fill_tables(initialize: Callable[..., None]) -> Callable[..., None]:
    """GPT-Neo and a few others would raise a bare KeyError as they build their layers."""

    @functools.wraps(initialize)
    def filling(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> None:
        initialize(model, *arguments, **keywords)
        if _names_ringfold(model):
            names = getattr(sys.modules.get(type(model).__module__), "__dict__", {})
            for name, table in names.items():
                if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict):
                    table.setdefault("ringfold", functools.partial(_build_eager, table))

    return filling


@functools.cache  # So that it runs once.
def guard_models() -> None:
    """From now on, hooks each model that is built with Ringfold's attention or switched to it."""
    PreTrainedModel.__init__ = _then_fill_tables(PreTrainedModel.__init__)  # type: ignore[method-assign]
    for name in "post_init", "set_attn_implementation":
        setattr(PreTrainedModel, name, _then_guard(getattr(PreTrainedModel, name)))
    # Any model could be given a shard, and one with another attention must refuse it.
    _sharded.wrap_existing()
    _sharded.guard_generate()
    GenerationMixin.generate = _checking_cache(GenerationMixin.generate)  # type: ignore[method-assign]
