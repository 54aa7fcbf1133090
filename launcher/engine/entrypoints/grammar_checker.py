"""A child that compiles untrusted grammars, so that a crash or a runaway costs only itself.

Its first message is the memory limit, and each later one is a Grammar. It answers each with a
reason for refusing it, which is empty if there is none, and with its own resident memory.
"""

import math
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from launcher.ipc.parent import Parent
from launcher.memory.grammars import MAX_COMPILE_SECONDS
from launcher.text.grammar.matcher import (
    BYTE_VOCABULARY,
    CHECKER_STACK_BYTES,
    TokenTables,
    find_fault,
)


def main(parent: Parent) -> None:
    """Work on a thread, whose stack has one size whatever the user's `ulimit` says."""
    _set_soft_limit(resource.RLIMIT_CORE, 0)
    threading.stack_size(CHECKER_STACK_BYTES)
    ThreadPoolExecutor(1).submit(_serve, parent).result()


def _serve(parent: Parent) -> None:
    memory_limit: int = parent.receive()
    tables = TokenTables(BYTE_VOCABULARY)
    process = psutil.Process()
    if sys.platform == "linux":  # macOS ignores this limit, so the parent also watches our memory
        _set_soft_limit(resource.RLIMIT_DATA, process.memory_info().data + memory_limit)
    parent.send(("", process.memory_info().rss))
    while True:
        grammar = parent.receive()
        _set_soft_limit(resource.RLIMIT_CPU, math.ceil(time.process_time() + MAX_COMPILE_SECONDS))
        matcher = tables.matcher(grammar)
        parent.send((find_fault(matcher), process.memory_info().rss))
        del matcher


def _set_soft_limit(kind: int, value: int) -> None:
    _, hard_limit = resource.getrlimit(kind)
    if hard_limit != resource.RLIM_INFINITY:
        value = min(value, hard_limit)
    resource.setrlimit(kind, (value, hard_limit))
