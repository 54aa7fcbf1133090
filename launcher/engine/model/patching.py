"""The one way to step into mlx-lm's code: around one module's method, or a function."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

import mlx.nn as nn
from mlx.utils import tree_flatten

Around = Callable[..., Any]  # (the original function, *its arguments); a method's begin with self

# Weak, since a class holds its `around`, and that may hold weights.
_subclasses: "WeakValueDictionary[tuple[type, Around, str], type]" = WeakValueDictionary()


def patch(
    target: nn.Module | ModuleType, around: Around, name: str = "__call__"
) -> Callable[[], None]:
    """Other instances of a module's class stay as they are. Returns the way back."""
    if isinstance(target, ModuleType):
        original = getattr(target, name)
        setattr(target, name, partial(around, original))
        return partial(setattr, target, name, original)
    base = type(target)
    object.__setattr__(target, "__class__", _subclass(base, around, name))
    return partial(object.__setattr__, target, "__class__", base)


def set_private_attr(module: nn.Module, name: str, value: object) -> None:
    """Keep a value on the module, without making it one of its parameters or children."""
    object.__setattr__(module, name, value)


@contextmanager
def patched(
    targets: Iterable[nn.Module | ModuleType], around: Around, name: str = "__call__"
) -> Iterator[None]:
    with ExitStack() as undo:
        for target in {id(target): target for target in targets}.values():
            undo.callback(patch(target, around, name))
        yield


@contextmanager
def reclassed(module: nn.Module, kind: type) -> Iterator[None]:
    """With a class that it had earlier, a module is free of what has intercepted it since."""
    own = type(module)
    object.__setattr__(module, "__class__", kind)
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", own)


def leaf_modules(module: nn.Module) -> list[nn.Module]:
    return [leaf for _, leaf in tree_flatten(module.leaf_modules(), is_leaf=nn.Module.is_module)]


def child_modules(module: nn.Module) -> list[nn.Module]:
    return [child for _, child in tree_flatten(module.children(), is_leaf=nn.Module.is_module)]


def _subclass(base: type, around: Around, method: str) -> type:
    original = getattr(base, method)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(original, self, *args, **kwargs)

    members = {method: call, "__module__": base.__module__}
    key = base, around, method
    return _subclasses.get(key) or _subclasses.setdefault(
        key, type(base.__name__, (base,), members)
    )
