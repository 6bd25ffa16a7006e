"""Models with attention code of their own, which transformers lets take our name all the same.

They run that code, on a mask that means to it what eager's does. What is left is to let them be
built, and to tell the user. transformers has no hook for either, so three methods are wrapped.
"""

import functools
import inspect
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from transformers import AttentionInterface, PreTrainedModel


def _extend_tables(model: Any, chosen: str, name: str) -> None:
    """Some models, such as GPT-Neo, look their attention's class up by the name."""
    if chosen != name:
        return
    for base in type(model).__mro__:
        if issubclass(base, PreTrainedModel) and (source := sys.modules.get(base.__module__)):
            for table in list(vars(source).values()):
                if type(table) is dict and inspect.isclass(table.get("eager")):
                    table.setdefault(name, table["eager"])


@functools.cache
def _names_used(layer: type) -> dict[str, object]:
    """The names in a class's methods, each with the global that it stands for, if any."""
    methods = [
        inspect.unwrap(method)
        for base in layer.__mro__
        if base not in PreTrainedModel.__mro__
        for method in vars(base).values()
        if inspect.isfunction(method)
    ]
    return {
        name: method.__globals__.get(name)
        for method in filter(inspect.isfunction, methods)
        for name in method.__code__.co_names
    }


def _calls_interface(layer: Any) -> bool:
    return any(
        isinstance(used, AttentionInterface) for used in _names_used(layer.__class__).values()
    )


def _attends_itself(layer: Any) -> bool:
    return (
        "Attention" in type(layer).__name__
        and not {"softmax", "Softmax", "scaled_dot_product_attention"}.isdisjoint(
            _names_used(layer.__class__)
        )
        and not any(map(_calls_interface, layer.modules()))
    )


def _is_part_of_another(model: Any) -> bool:
    """Whether a larger model is being built around it. That one will speak for all its parts."""
    builders = (
        frame.f_locals.get("self")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if frame.f_code.co_name == "__init__"
    )
    return any(isinstance(other, PreTrainedModel) and other is not model for other in builders)


def _warn_of_own_attention(model: Any, name: str) -> None:
    parts = [
        part
        for part in model.modules()
        if isinstance(part, PreTrainedModel) and part.config._attn_implementation == name
    ]
    if not parts or _is_part_of_another(model):
        return
    layers = {layer for part in parts for layer in part.modules()}
    callers = list(filter(_calls_interface, layers))
    if not callers:
        cause = ": it does not call transformers' attention interface, and runs as with 'eager'"
    elif all(
        getattr(getattr(layer, "config", None), "_attn_implementation", name) != name
        for layer in callers
    ):
        cause = ": the setting did not reach its attention layers. Pass it to from_pretrained"
    elif own := sorted({type(layer).__name__ for layer in layers if _attends_itself(layer)}):
        cause = (
            f"'s {', '.join(own)}, whose attention code is the model's own. Its other attention "
            "layers use them"
        )
    else:
        return
    warnings.warn(
        f"te_softmax's kernels are not in use in {type(model).__name__}{cause}", stacklevel=4
    )


def _after(method: str, action: Callable[[Any, Any], None]) -> None:
    """Calls `action(model, result)` after each call of that method of any model."""
    original = getattr(PreTrainedModel, method)

    @functools.wraps(original)
    def wrapper(model: Any, *arguments: Any, **keywords: Any) -> Any:
        result = original(model, *arguments, **keywords)
        action(model, result)
        return result

    setattr(PreTrainedModel, method, wrapper)


@functools.cache
def watch(name: str) -> None:
    """Looks after every model that takes this name from now on. Other models are left alone."""
    _after("get_correct_attn_implementation", functools.partial(_extend_tables, name=name))
    for method in ("post_init", "set_attn_implementation"):
        _after(method, lambda model, _: _warn_of_own_attention(model, name))
