"""Import a library's module without the parts of the library that it imports but we never use."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any


def defer_package(name: str) -> None:
    """Make a package's modules importable without running its `__init__`.

    The `__init__` runs later, when an attribute of the package itself is first needed.
    """
    if name in sys.modules:
        return
    spec = importlib.util.find_spec(name)
    if spec is None or spec.loader is None:
        return
    loader = spec.loader
    package = importlib.util.module_from_spec(spec)
    sys.modules[name] = package
    parent_name, _, child_name = name.rpartition(".")
    if parent_name:
        setattr(sys.modules[parent_name], child_name, package)

    def run_init(attribute: str) -> Any:
        if attribute.startswith("__") and attribute not in ("__all__", "__version__"):
            raise AttributeError(attribute)
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        return getattr(package, attribute)

    vars(package)["__getattr__"] = run_init


@contextmanager
def deferred_functions(*module_names: str) -> Iterator[None]:
    """Make `from MODULE import NAME` give a function that imports MODULE when it is called.

    This holds inside the block, and only for those modules that are not imported yet.
    """
    stand_ins = {name: ModuleType(name) for name in module_names if name not in sys.modules}
    for name, stand_in in stand_ins.items():
        vars(stand_in)["__getattr__"] = partial(_deferred_function, name)
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            del sys.modules[name]


def _deferred_function(module_name: str, name: str) -> Callable[..., Any]:
    if name.startswith("__"):
        raise AttributeError(name)

    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module(module_name), name)(*args, **kwargs)

    return call
