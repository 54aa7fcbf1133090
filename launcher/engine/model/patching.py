"""Monkey-patching: wrap a method of one `nn.Module`, or a function of a Python module."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

import mlx.nn as nn
from mlx.utils import tree_flatten

# A wrapper is called as `around(original, *args, **kwargs)`. For a method, `args` begins with self.
Around = Callable[..., Any]

# The references are weak, because a subclass keeps its wrapper alive, which may hold weights.
_subclasses: "WeakValueDictionary[tuple[type, Around, str], type]" = WeakValueDictionary()


def patch(
    target: nn.Module | ModuleType, around: Around, name: str = "__call__"
) -> Callable[[], None]:
    """Route calls of `target`'s method or function through `around`. Return a function to undo it.

    An `nn.Module` is given a subclass of its own, so other instances of its class are not affected.
    """
    if isinstance(target, ModuleType):
        original = getattr(target, name)
        setattr(target, name, partial(around, original))
        return partial(setattr, target, name, original)
    base = type(target)
    object.__setattr__(target, "__class__", _subclass(base, around, name))
    return partial(object.__setattr__, target, "__class__", base)


def set_private_attr(module: nn.Module, name: str, value: object) -> None:
    """Set an attribute on a module, without making it one of its parameters or children."""
    object.__setattr__(module, name, value)


@contextmanager
def patched(
    targets: Iterable[nn.Module | ModuleType], around: Around, name: str = "__call__"
) -> Iterator[None]:
    """Patch each target once, for the duration of the context."""
    with ExitStack() as undo:
        for target in {id(target): target for target in targets}.values():
            undo.callback(patch(target, around, name))
        yield


@contextmanager
def reclassed(module: nn.Module, earlier_class: type) -> Iterator[None]:
    """Give a module a class that it had earlier, which suspends all patches made since."""
    current_class = type(module)
    object.__setattr__(module, "__class__", earlier_class)
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", current_class)


def leaf_modules(module: nn.Module) -> list[nn.Module]:
    """Return the descendants of a module that have no children."""
    return [leaf for _, leaf in tree_flatten(module.leaf_modules(), is_leaf=nn.Module.is_module)]


def child_modules(module: nn.Module) -> list[nn.Module]:
    """Return a module's direct children, including those in lists and dicts."""
    return [child for _, child in tree_flatten(module.children(), is_leaf=nn.Module.is_module)]


def _subclass(base: type, around: Around, method: str) -> type:
    """Return a cached subclass of `base` whose `method` goes through `around`."""
    original = getattr(base, method)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(original, self, *args, **kwargs)

    members = {method: call, "__module__": base.__module__}
    key = base, around, method
    return _subclasses.get(key) or _subclasses.setdefault(
        key, type(base.__name__, (base,), members)
    )
