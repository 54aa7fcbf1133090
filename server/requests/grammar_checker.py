"""Turning requests' schemas into grammars that are safe to give to an engine.

llguidance compiles each one first in a child process, under limits on its stack, memory and time.
"""

import asyncio
import hashlib
import os
import selectors
import signal
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from starlette.requests import ClientDisconnect

from launcher.hardware.gauge import rss_bytes
from launcher.ipc.child import Child, ChildEnded
from launcher.memory.grammars import MAX_COMPILE_SECONDS, Grammar, lexer_state_limit
from launcher.settings.sizes import MIB, format_size
from launcher.text.grammar.spec import GrammarSpec, build_grammar
from launcher.text.prompt import BadPrompt

_POLL_SECONDS = 0.005
_MAX_WAIT_SECONDS = 12 * MAX_COMPILE_SECONDS  # by the clock, for a child that gets no CPU
_MAX_KEPT_BYTES = 4 * MIB  # a child that grew more is replaced, so that the next size is true
_OVER_TIME = f"compiling it takes more than {MAX_COMPILE_SECONDS} s"
_MAX_VERDICTS = 256
_CLIENT_POLL_SECONDS = 0.25


class _Verdict(NamedTuple):
    fault: str  # empty if the grammar passed
    compiled_bytes: int = 0


class GrammarChecker:
    """Checks one grammar at a time. Its child starts with the first.

    Two requests are in hand at once, so that one which needs many checks lets the others pass.
    """

    def __init__(self, memory_limit: int) -> None:
        self._memory_limit = memory_limit
        self._builders = ThreadPoolExecutor(2, "grammar-builder")
        self._checking = ThreadPoolExecutor(1, "grammar-checker")  # only it talks to the child
        self._verdicts: OrderedDict[bytes, _Verdict] = OrderedDict()  # by the grammar's hash
        self._child: Child | None = None
        self._idle_bytes = 0  # the child's resident memory before its first grammar

    @property
    def resident_bytes(self) -> int:
        child = self._child
        return rss_bytes([child.process.pid]) if child else 0

    async def build(self, spec: GrammarSpec, client_left: Callable[[], Awaitable[bool]]) -> Grammar:
        """Return the checked grammar, or raise BadPrompt. The work ends if the client leaves."""
        abandoned = threading.Event()
        check = partial(self.check, abandoned=abandoned)
        building = asyncio.wrap_future(self._builders.submit(build_grammar, spec, check))
        try:
            while not (await asyncio.wait([building], timeout=_CLIENT_POLL_SECONDS))[0]:
                if await client_left():
                    raise ClientDisconnect
            return building.result()
        finally:
            abandoned.set()
            building.cancel()

    def check(self, grammar: Grammar, abandoned: threading.Event | None = None) -> Grammar:
        """Return the grammar with the memory that compiling it takes, or raise BadPrompt."""
        grammar = replace(grammar, max_lexer_states=lexer_state_limit(self._memory_limit))
        verdict = self._checking.submit(self._judge, grammar, abandoned or threading.Event())
        fault, compiled_bytes = verdict.result()
        if fault:
            raise BadPrompt(fault)
        return replace(grammar, compiled_bytes=compiled_bytes)

    def _judge(self, grammar: Grammar, abandoned: threading.Event) -> _Verdict:
        digest = hashlib.sha256(grammar.text.encode(errors="surrogatepass")).digest()
        verdict = self._verdicts.pop(digest, None) or self._compile(grammar, abandoned)
        self._verdicts[digest] = verdict
        if len(self._verdicts) > _MAX_VERDICTS:
            self._verdicts.popitem(last=False)
        return verdict

    def _compile(self, grammar: Grammar, abandoned: threading.Event) -> _Verdict:
        if abandoned.is_set():
            raise ClientDisconnect
        child = self._running_child()
        peak_bytes = None
        try:
            child.send(grammar)
            polled_bytes = self._watch(child, abandoned)
            fault, resident_bytes = child.receive()
            peak_bytes = max(polled_bytes, resident_bytes - self._idle_bytes)
            return _Verdict(fault, peak_bytes)
        except ChildEnded:
            return _Verdict(self._explain_end(child.process.returncode))
        finally:
            if peak_bytes is None or peak_bytes > _MAX_KEPT_BYTES:
                self._end_child()

    def _running_child(self) -> Child:
        if self._child and self._child.process.poll() is not None:
            self._end_child()
        if not self._child:
            child = Child("launcher.engine.entrypoints.grammar_checker", os.environ)
            child.send(self._memory_limit)
            _, self._idle_bytes = child.receive()
            self._child = child
        return self._child

    def _end_child(self) -> None:
        if child := self._child:
            self._child = None
            child.close()

    def _watch(self, child: Child, abandoned: threading.Event) -> int:
        """Wait until the child answers or ends, and return the most that it was seen to grow."""
        peak_bytes = 0
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        with selectors.DefaultSelector() as selector:
            selector.register(child.socket, selectors.EVENT_READ)
            while not selector.select(_POLL_SECONDS):
                peak_bytes = max(peak_bytes, self.resident_bytes - self._idle_bytes)
                if abandoned.is_set():
                    raise ClientDisconnect
                if peak_bytes > self._memory_limit:
                    child.process.kill()  # which reads as a lack of memory
                if time.monotonic() > deadline:
                    raise BadPrompt(_OVER_TIME)
        return peak_bytes

    def _explain_end(self, status: int) -> str:
        if status == -signal.SIGXCPU:
            return _OVER_TIME
        if status in (-signal.SIGSEGV, -signal.SIGBUS):
            return "it is nested too deeply, counting its chains of $ref"
        # Rust aborts when an allocation fails, Python exits, and `_watch` kills.
        limit = format_size(self._memory_limit)
        return f"compiling it takes more than {limit} of memory (server.grammar_memory)"
