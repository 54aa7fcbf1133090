"""A child process that compiles untrusted grammars, so that a crash or a runaway harms no engine.

The first message is the memory limit, and each later message is a Grammar. Each reply holds the
reason to refuse the grammar (empty if there is none), and this process's resident memory.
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
    """Compile on a thread, whose stack size does not depend on the user's `ulimit`."""
    _set_soft_limit(resource.RLIMIT_CORE, 0)
    threading.stack_size(CHECKER_STACK_BYTES)
    ThreadPoolExecutor(1).submit(_serve, parent).result()


def _serve(parent: Parent) -> None:
    memory_limit: int = parent.receive()
    tables = TokenTables(BYTE_VOCABULARY)
    process = psutil.Process()
    if sys.platform == "linux":  # macOS ignores this limit, so the parent also polls the RSS
        _set_soft_limit(resource.RLIMIT_DATA, process.memory_info().data + memory_limit)
    parent.send(("", process.memory_info().rss))
    while True:
        grammar = parent.receive()
        _set_soft_limit(resource.RLIMIT_CPU, math.ceil(time.process_time() + MAX_COMPILE_SECONDS))
        matcher = tables.matcher(grammar)
        parent.send((find_fault(matcher), process.memory_info().rss))
        del matcher


def _set_soft_limit(resource_id: int, value: int) -> None:
    _, hard_limit = resource.getrlimit(resource_id)
    if hard_limit != resource.RLIM_INFINITY:
        value = min(value, hard_limit)
    resource.setrlimit(resource_id, (value, hard_limit))
