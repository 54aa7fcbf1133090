"""OpenAI's response bodies. Each step of a choice is one chunk's worth."""

import secrets
import time
from collections import Counter
from typing import Any

from launcher.engine.protocol.request import Token
from launcher.text.codec import Codec
from server.generation import Generation, Step

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Format:
    def __init__(self, generation: Generation, codec: Codec, model: str) -> None:
        self._generation, self._codec = generation, codec
        self._job = job = generation.job
        chat_object = "chat.completion.chunk" if job.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if job.chat else "cmpl-") + secrets.token_hex(12),
            "object": chat_object if job.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()
        self._calls: Counter[int] = Counter()
        self._characters: Counter[int] = Counter()

    def chunk(self, step: Step) -> Json | None:
        delta = step.delta
        news = delta.content or delta.reasoning or delta.calls or step.token.logprob is not None
        if not news and not step.finish and step.index in self._begun:
            return None
        usage = {"usage": None} if self._job.include_usage else {}
        return self._head | {"choices": [self.choice(step)]} | usage

    def closing(self) -> Json:
        """The last chunk of a stream, and the frame of a whole response."""
        return self._head | {"choices": [], "usage": self._generation.usage}

    def choice(self, step: Step) -> Json:
        first = step.index not in self._begun
        self._begun.add(step.index)
        body = self._chat(step, first) if self._job.chat else self._completion(step, first)
        return {"index": step.index, **body, "finish_reason": step.finish}

    def _chat(self, step: Step, first: bool) -> Json:
        delta: Json = {"role": "assistant"} if first else {}
        if step.delta.content or first:
            delta["content"] = step.delta.content
        if step.delta.reasoning:
            delta["reasoning_content"] = delta["reasoning"] = step.delta.reasoning
        for call in step.delta.calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"index": self._calls[step.index], "id": call.id, "type": "function"}
            delta.setdefault("tool_calls", []).append(entry | {"function": function})
            self._calls[step.index] += 1
        if self._job.sampling.logprobs is None:
            return {"delta": delta, "logprobs": None}
        logprobs = {"content": [self._chat_logprob(step.token)], "refusal": None}
        return {"delta": delta, "logprobs": logprobs}

    def _chat_logprob(self, token: Token) -> Json:
        def entry(number: int, logprob: float | None) -> Json:
            data = self._codec.token_bytes(number)
            return {"token": _label(data), "logprob": _finite(logprob), "bytes": list(data)}

        alternatives = [entry(*pair) for pair in token.alternatives]
        return entry(token.id, token.logprob) | {"top_logprobs": alternatives}

    def _completion(self, step: Step, first: bool) -> Json:
        prompt, token = self._generation.prompts[step.index].tokens, step.token
        text = (self._codec.decode(prompt) if first and self._job.echo else "") + step.delta.content
        if self._job.sampling.logprobs is None:
            return {"text": text, "logprobs": None}

        def label(number: int) -> str:
            return _label(self._codec.token_bytes(number))

        logprobs = {
            "tokens": [label(token.id)],
            "token_logprobs": [_finite(token.logprob)],
            "top_logprobs": [{label(number): _finite(p) for number, p in token.alternatives}],
            "text_offset": [self._characters[step.index]],
        }
        self._characters[step.index] += len(text)
        return {"text": text, "logprobs": logprobs}


def _label(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
