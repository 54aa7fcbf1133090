"""A load-generating client for any OpenAI-compatible server.

It uses only http.client, so that its own overhead does not distort the measurement.
"""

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
from launcher.tuning.screenshots import screenshot_url
from launcher.tuning.workloads import BenchRequest

TIMEOUT_SECONDS = 900  # of silence; mlx-lm's server compiles for minutes on a new machine

# Each word is one token in most vocabularies. All have the same length, for byte-level tokenizers.
_WORDS = """also area back book call city come door each fact form game good hand head help home
idea keep kind land late life line long make mind move name need next open part play read road room
side take team time town turn walk week word work year""".split()  # noqa: SIM905


class Client:
    """Sends synthetic completion requests to one server. A URL may name the model as URL#MODEL."""

    _task = "generate"

    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        self.url = url
        self.sampling: dict[str, float] = {}  # request fields that replace greedy decoding
        self.only_chats = False  # some vision servers, such as mlx-vlm's, have no completions route
        self._parts = urlsplit(url)
        self._root = self._parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._model = self._parts.fragment or model

    def get(self, path: str) -> tuple[int, str]:
        """Return the status and text of a GET. If the connection fails, return 0 and the error."""
        try:
            with closing(self._connection(10)) as connection:
                connection.request("GET", self._root + path, headers=self._headers)
                response = connection.getresponse()
                return response.status, response.read().decode(errors="replace")
        except (OSError, HTTPException, ValueError) as error:
            return 0, str(error)

    @cached_property
    def model(self) -> str:
        return self._model or self._list_models()[0]

    def choose_model(self, name: str) -> None:
        """Pick the server's model that matches `name`, unless a model was already given.

        Taking the first is not safe: some servers list every model on their disk, and load
        whichever one is asked for.
        """
        if self._model:
            return
        listed = self._list_models()
        namesakes = [
            model for model in listed if Path(model).name.lower() == Path(name).name.lower()
        ]
        choices = [name] if name in listed else namesakes or listed
        if len(choices) > 1:
            raise LaunchError(
                f"{self.url} lists several models: {', '.join(choices)}. Name the one to compare "
                f"with, as in --against '{self.url}#{choices[0]}'."
            )
        self._model = choices[0]

    @cached_property
    def characters_per_token(self) -> float:
        """The characters in a prompt token. One request measures it, so no tokenizer is needed."""
        body = self._make_body(_random_text(240, "calibration"), 1)
        sample = self.complete(_as_chat(body) if self.only_chats else body)
        if sample.outcome != "ok":
            raise LaunchError(f"{self.url} did not answer a first request: {sample.detail}")
        return 240 / sample.prompt_tokens if sample.prompt_tokens else 5

    def body(self, request: BenchRequest, seed: str) -> dict[str, Any]:
        """Return a request body whose prompt is random text of about the requested length."""
        body = self._make_body(self.prompt(request, seed), request.max_tokens)
        if request.has_image:
            image = {"type": "image_url", "image_url": {"url": screenshot_url(seed)}}
            return _as_chat(body, image)
        return body

    def prompt(self, request: BenchRequest, seed: str) -> str:
        num_shared_chars = round(request.shared_tokens * self.characters_per_token)
        num_unique_chars = max(
            round(request.prompt_tokens * self.characters_per_token) - num_shared_chars, 1
        )
        return _random_text(num_shared_chars, "shared") + _random_text(num_unique_chars, seed)

    def burst(self, requests: Sequence[BenchRequest], seed: str) -> tuple[list[Sample], float]:
        """Send all requests at once, and return their samples and the total seconds.

        Connections are opened one by one beforehand, since some servers have a short backlog.
        """
        bodies = [self.body(request, f"{seed} {index}") for index, request in enumerate(requests)]
        connections = [self._connection(TIMEOUT_SECONDS) for _ in requests]
        pool = ThreadPoolExecutor(len(requests))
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
            for sock in filter(None, (connection.sock for connection in connections)):
                sock.shutdown(socket.SHUT_RDWR)
            raise
        finally:
            pool.shutdown(wait=False)

    def complete(
        self,
        body: dict[str, Any],
        connection: HTTPConnection | None = None,
        leave_after: int | None = None,
    ) -> Sample:
        """Stream one completion and time its tokens. `leave_after` disconnects after that many."""
        sample = Sample(time.perf_counter())
        try:
            with closing(connection or self._connection(TIMEOUT_SECONDS)) as link:
                path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
                link.request("POST", self._root + path, json.dumps(body), self._headers)
                with link.getresponse() as response:
                    _read_stream(response, sample, leave_after)
        except (OSError, HTTPException, ValueError, LookupError) as error:
            sample.outcome = "lost"
            sample.detail = f"{type(error).__name__}: {error}"
        sample.tokens = sample.tokens or len(sample.arrivals)
        return sample

    def _list_models(self) -> list[str]:
        """Return the server's models: those with this client's task, if it marks any so."""
        status, text = self.get("/v1/models")
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            models = json.loads(text)["data"]
            suitable = [model for model in models if model.get("task") == self._task]
            if names := [str(model["id"]) for model in suitable or models]:
                return names
        cause = f"status {status}" if status else text
        fix = "Name it as URL#MODEL." if status == 200 else "Check the address and any API key."
        raise LaunchError(f"{self.url} lists no model ({cause}). {fix}")

    def _make_body(self, prompt: str, max_tokens: int) -> dict[str, Any]:
        fixed = {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
        return {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "stream": True,
            **fixed,
            **self.sampling,
        }

    def _connection(self, timeout: float) -> HTTPConnection:
        kind = HTTPSConnection if self._parts.scheme == "https" else HTTPConnection
        return kind(self._parts.netloc, timeout=timeout)


def _as_chat(body: dict[str, Any], *images: dict[str, Any]) -> dict[str, Any]:
    """Turn a completion's body into a chat's, with `images` before its prompt."""
    chat = dict(body)
    text = {"type": "text", "text": chat.pop("prompt")}
    return chat | {"messages": [{"role": "user", "content": [*images, text]}]}


def failed_outcome(status: int) -> str:
    return "refused" if status in (400, 413, 429, 503) else "lost"


def _read_stream(response: HTTPResponse, sample: Sample, leave_after: int | None) -> None:
    """Read a response's server-sent events into `sample`, noting when each token arrives."""
    if response.status != 200:
        sample.outcome = failed_outcome(response.status)
        sample.detail = f"{response.status} {response.read(400).decode(errors='replace')}"
        return
    sample.detail = "the stream ended early"
    for line in response:
        if leave_after is not None and len(sample.arrivals) >= leave_after:
            sample.outcome = "cancelled"
            sample.detail = ""
            return
        if not line.startswith(b"data:") or b"[DONE]" in line[:12]:
            continue
        chunk = json.loads(line[5:])
        if error := chunk.get("error"):
            is_out_of_memory = isinstance(error, dict) and error.get("code") == "memory_pressure"
            sample.outcome = "refused" if is_out_of_memory else "lost"
            sample.detail = str(error)
            return
        for choice in chunk.get("choices") or ():
            if _has_token(choice, is_first=not sample.arrivals):
                sample.arrivals.append(time.perf_counter())
            if choice.get("finish_reason"):
                sample.outcome = "ok"
                sample.detail = ""
        if usage := chunk.get("usage"):
            sample.tokens = usage["completion_tokens"]
            sample.prompt_tokens = usage["prompt_tokens"]


def _has_token(choice: dict[str, Any], is_first: bool) -> bool:
    """Return whether a chunk marks a token's arrival. A chat's role may come before any token."""
    if (delta := choice.get("delta")) is None:
        return bool(choice.get("text")) or is_first
    has_text = any(delta.get(key) for key in ("content", "reasoning_content", "reasoning"))
    return has_text or (is_first and bool(choice.get("finish_reason")))


def _random_text(num_chars: int, seed: str) -> str:
    words = Random(seed).choices(_WORDS, k=num_chars // 5 + 1)
    return "".join(f" {word}" for word in words)[:num_chars]
