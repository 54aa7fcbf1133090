"""A client for any OpenAI-compatible server, light enough not to be what is measured."""

import json
import socket
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cached_property
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from random import Random
from typing import Any
from urllib.parse import urlsplit

from launcher.errors import LaunchError
from launcher.tuning.results import Sample
from launcher.tuning.workloads import BenchRequest

TIMEOUT_SECONDS = 900  # of silence; a stock server compiles for minutes on a new machine

# One token each in most vocabularies, and of one length for those that count bytes.
_WORDS = """also area back book call city come door each fact form game good hand head help home
idea keep kind land late life line long make mind move name need next open part play read road room
side take team time town turn walk week word work year""".split()  # noqa: SIM905


class Client:
    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        self.url, self._parts = url, urlsplit(url)
        self._root = self._parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._model = self._parts.fragment or model

    def get(self, path: str) -> tuple[int, str]:
        """Status 0 means that nothing answered."""
        try:
            with closing(self._connection(10)) as connection:
                connection.request("GET", self._root + path, headers=self._headers)
                response = connection.getresponse()
                return response.status, response.read().decode(errors="replace")
        except (OSError, HTTPException, ValueError) as error:
            return 0, str(error)

    @cached_property
    def model(self) -> str:
        return self._model or self._listed()[0]

    def choose_model(self, name: str) -> None:
        """Some servers list every model on their disk, and load whichever one is asked for."""
        if self._model:
            return
        listed = self._listed()
        alike = [each for each in listed if Path(each).name.lower() == Path(name).name.lower()]
        choices = [name] if name in listed else alike or listed
        if len(choices) > 1:
            raise LaunchError(
                f"{self.url} lists several models: {', '.join(choices)}. Name the one to compare "
                f"with, as in --against '{self.url}#{choices[0]}'."
            )
        self._model = choices[0]

    @cached_property
    def characters_per_token(self) -> float:
        """The server's own count decides, so no tokenizer is needed here."""
        sample = self.complete(self._body(_words(240, "calibration"), 1))
        if sample.outcome != "ok":
            raise LaunchError(f"{self.url} did not answer a first request: {sample.detail}")
        return 240 / sample.prompt_tokens if sample.prompt_tokens else 5

    def body(self, ask: BenchRequest, seed: str) -> dict[str, Any]:
        shared = round(ask.shared_tokens * self.characters_per_token)
        own = max(round(ask.prompt_tokens * self.characters_per_token) - shared, 1)
        return self._body(_words(shared, "shared") + _words(own, seed), ask.max_tokens)

    def burst(self, asks: Sequence[BenchRequest], seed: str) -> tuple[list[Sample], float]:
        """Send all at once. Connecting comes first, since some servers have a short backlog."""
        bodies = [self.body(ask, f"{seed} {index}") for index, ask in enumerate(asks)]
        connections = [self._connection(TIMEOUT_SECONDS) for _ in asks]
        pool = ThreadPoolExecutor(len(asks))
        try:
            for connection in connections:
                connection.connect()
                time.sleep(0.002)
            began = time.perf_counter()
            samples = list(pool.map(self.complete, bodies, connections))
            return samples, time.perf_counter() - began
        except OSError as error:
            raise LaunchError(f"Cannot reach {self.url}: {error}.") from None
        except KeyboardInterrupt:
            for each in filter(None, (connection.sock for connection in connections)):
                each.shutdown(socket.SHUT_RDWR)
            raise
        finally:
            pool.shutdown(wait=False)

    def complete(
        self,
        body: dict[str, Any],
        connection: HTTPConnection | None = None,
        leave_after: int | None = None,
    ) -> Sample:
        sample = Sample(time.perf_counter())
        try:
            with closing(connection or self._connection(TIMEOUT_SECONDS)) as link:
                link.request(
                    "POST", f"{self._root}/v1/completions", json.dumps(body), self._headers
                )
                with link.getresponse() as response:
                    _read(response, sample, leave_after)
        except (OSError, HTTPException, ValueError, LookupError) as error:
            sample.outcome, sample.detail = "lost", f"{type(error).__name__}: {error}"
        sample.tokens = sample.tokens or len(sample.arrivals)
        return sample

    def _listed(self) -> list[str]:
        status, text = self.get("/v1/models")
        with suppress(ValueError, LookupError, TypeError):
            if names := [str(each["id"]) for each in json.loads(text)["data"]]:
                return names
        cause = f"status {status}" if status else text
        fix = "Name it as URL#MODEL." if status == 200 else "Check the address and any API key."
        raise LaunchError(f"{self.url} lists no model ({cause}). {fix}")

    def _body(self, prompt: str, max_tokens: int) -> dict[str, Any]:
        fixed = {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
        return {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "stream": True,
            **fixed,
        }

    def _connection(self, timeout: float) -> HTTPConnection:
        kind = HTTPSConnection if self._parts.scheme == "https" else HTTPConnection
        return kind(self._parts.netloc, timeout=timeout)


def _read(response: HTTPResponse, sample: Sample, leave_after: int | None) -> None:
    if response.status != 200:
        sample.outcome = "refused" if response.status in (400, 413, 429, 503) else "lost"
        sample.detail = f"{response.status} {response.read(400).decode(errors='replace')}"
        return
    sample.detail = "the stream ended early"
    for line in response:
        if leave_after is not None and len(sample.arrivals) >= leave_after:
            sample.outcome, sample.detail = "cancelled", ""
            return
        if not line.startswith(b"data:") or b"[DONE]" in line[:12]:
            continue
        chunk = json.loads(line[5:])
        if error := chunk.get("error"):
            held = isinstance(error, dict) and error.get("code") == "memory_pressure"
            sample.outcome, sample.detail = "refused" if held else "lost", str(error)
            return
        for choice in chunk.get("choices") or ():
            if choice.get("text") or not sample.arrivals:
                sample.arrivals.append(time.perf_counter())
            if choice.get("finish_reason"):
                sample.outcome, sample.detail = "ok", ""
        if usage := chunk.get("usage"):
            sample.tokens, sample.prompt_tokens = usage["completion_tokens"], usage["prompt_tokens"]


def _words(characters: int, seed: str) -> str:
    return "".join(f" {word}" for word in Random(seed).choices(_WORDS, k=characters // 5 + 1))[
        :characters
    ]
