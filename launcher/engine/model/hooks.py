"""Stepping in around the calls of single modules, without touching their classes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import mlx.nn as nn
from mlx.utils import tree_flatten

Around = Callable[..., Any]  # (the original function, the module, *args, **kwargs)


def intercept(module: nn.Module, around: Around, method: str = "__call__") -> None:
    base: Any = type(module)
    object.__setattr__(module, "__class__", _subclass(base, around, method))


@contextmanager
def intercepted(modules: list[nn.Module], around: Around) -> Iterator[None]:
    with ExitStack() as undo:
        for module in {id(module): module for module in modules}.values():
            undo.callback(object.__setattr__, module, "__class__", type(module))
            intercept(module, around)
        yield


def leaf_modules(module: nn.Module) -> list[nn.Module]:
    return [leaf for _, leaf in tree_flatten(module.leaf_modules(), is_leaf=nn.Module.is_module)]


def child_modules(module: nn.Module) -> list[nn.Module]:
    return [child for _, child in tree_flatten(module.children(), is_leaf=nn.Module.is_module)]


@cache
def _subclass(base: type, around: Around, method: str) -> type:
    original = getattr(base, method)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(original, self, *args, **kwargs)

    return type(base.__name__, (base,), {method: call, "__module__": base.__module__})
