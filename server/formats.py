"""OpenAI's response bodies. A whole response is one chunk that holds every step."""

import secrets
import time
from collections import Counter
from typing import Any

from launcher.engine.request import Token
from launcher.engine.text.codec import Codec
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

    def whole(self, steps: list[Step]) -> Json:
        choices: list[list[Step]] = [[] for _ in self._generation.answers]
        for step in steps:
            choices[step.index].append(step)
        return self._head | {
            "choices": list(map(self._choice, choices)),
            "usage": self._generation.usage,
        }

    def chunk(self, step: Step) -> Json | None:
        delta = step.delta
        news = delta.content or delta.reasoning or delta.calls or step.token.logprob is not None
        if not news and not step.finish and step.index in self._begun:
            return None
        usage = {"usage": None} if self._job.include_usage else {}
        return self._head | {"choices": [self._choice([step])]} | usage

    def usage_chunk(self) -> Json:
        return self._head | {"choices": [], "usage": self._generation.usage}

    def _choice(self, steps: list[Step]) -> Json:
        index = steps[0].index
        first = index not in self._begun
        self._begun.add(index)
        body = self._chat(steps, first) if self._job.chat else self._completion(steps, first)
        return {"index": index, **body, "finish_reason": steps[-1].finish}

    def _chat(self, steps: list[Step], first: bool) -> Json:
        content = "".join(step.delta.content for step in steps)
        message: Json = {"role": "assistant"} if first else {}
        if content or first:
            message["content"] = content
        if reasoning := "".join(step.delta.reasoning for step in steps):
            message["reasoning_content"] = message["reasoning"] = reasoning
        for call in (call for step in steps for call in step.delta.calls):
            position = {"index": self._calls[steps[0].index]} if self._job.stream else {}
            self._calls[steps[0].index] += 1
            function = {"name": call.name, "arguments": call.arguments}
            entry = {**position, "id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        if "tool_calls" in message and not content.strip() and not self._job.stream:
            message["content"] = None
        logprobs = None
        if self._job.sampling.logprobs is not None:
            logprobs = {
                "content": [self._chat_logprob(step.token) for step in steps],
                "refusal": None,
            }
        return {"delta" if self._job.stream else "message": message, "logprobs": logprobs}

    def _chat_logprob(self, token: Token) -> Json:
        def entry(number: int, logprob: float | None) -> Json:
            data = self._codec.token_bytes(number)
            return {"token": _label(data), "logprob": _finite(logprob), "bytes": list(data)}

        alternatives = [entry(*pair) for pair in token.alternatives]
        return entry(token.id, token.logprob) | {"top_logprobs": alternatives}

    def _completion(self, steps: list[Step], first: bool) -> Json:
        index = steps[0].index
        prompt = self._generation.prompts[index].tokens
        echo = self._codec.decode(prompt) if first and self._job.echo else ""
        text = echo + "".join(step.delta.content for step in steps)
        if self._job.sampling.logprobs is None:
            return {"text": text, "logprobs": None}

        def label(token: int) -> str:
            return _label(self._codec.token_bytes(token))

        offsets = []
        for step in steps:
            offsets.append(self._characters[index])
            self._characters[index] += len(step.delta.content)
        tokens = [step.token for step in steps]
        logprobs = {
            "tokens": [label(token.id) for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            "top_logprobs": [
                {label(t): _finite(p) for t, p in each.alternatives} for each in tokens
            ],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}


def _label(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
