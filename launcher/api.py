"""The engine in the caller's own process, with text going in and out."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from launcher.checkpoint import fetch_models
from launcher.engine.core.process_setup import prepare_process
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.request import EngineOutput, Request, SamplingParams
from launcher.engine.scheduling.memory_monitor import POLL_SECONDS
from launcher.errors import DoesNotFit, LaunchError, Problem, SettingsError
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import make_gauge
from launcher.planning.plan import Plan
from launcher.text.conversation import Call, Conversation, Message
from launcher.text.parsing.events import gather
from launcher.text.parsing.output_decoder import OutputDecoder
from launcher.text.processor import Processor
from launcher.text.prompt import BadPrompt


class Generator:
    """Applies a plan, loads its model and answers prompts. Make it before importing MLX.

    The whole process counts against the budget.
    """

    def __init__(self, plan: Plan) -> None:
        if plan.lineup:
            names = ", ".join(member.name for member in plan.lineup.members)
            message = f"a Generator runs one model. Give make_plan `only`, with one of {names}."
            raise SettingsError(Problem("", "models", message))
        if plan.cluster:
            raise LaunchError("A cluster runs only as a server. Give each node its --rank.")
        plan.check_runs()
        config = EngineConfig.from_plan(plan)
        prepare_process(config)
        from launcher.engine.core.startup import start_engine

        folders = fetch_models(plan.settings)
        self._codec = Processor(
            folders[0], plan.fit.model_spec, plan.settings.model.trust_remote_code
        )
        gauge = make_gauge(plan.hardware, this_host({}))
        self._engine, readback = start_engine(config, folders, lambda: gauge([os.getpid()]))
        self._context = readback.capacity.max_model_len
        self._serial = count()
        self._unread: dict[int, list[EngineOutput]] = {}

    def stream(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Sequence[str] = (),
    ) -> Iterator[str]:
        """Yield the answer to a user's message, or to a list of messages, without its reasoning.

        A model with no chat template continues the text instead. Streams that are read in turn
        share the engine's batches.
        """
        codec, engine = self._codec, self._engine
        _check_range("max_tokens", max_tokens, 1, 2**40)
        _check_range("temperature", temperature, 0, 2)
        _check_range("top_p", top_p, 0, 1)
        if isinstance(prompt, str) and not codec.tokenizer.has_chat_template:
            encoded = codec.encode_text(prompt, self._context)
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            encoded = codec.encode_chat(Conversation(list(map(_message, messages))), self._context)
        sampling = SamplingParams.over(
            codec.sampling_defaults, temperature=temperature, top_p=top_p, seed=seed
        )
        answer = OutputDecoder(codec, encoded, [stop] if isinstance(stop, str) else stop)
        number = next(self._serial)
        unread = self._unread[number] = []
        engine.add(
            Request(
                number, encoded.tokens, max_tokens, sampling, codec.stop_tokens, encoded.boundaries
            )
        )
        try:
            while not answer.finish:
                while not unread:
                    self._step()
                output = unread.pop(0)
                if failure := output.failure:
                    kind = LaunchError if failure.code == "engine_error" else DoesNotFit
                    raise kind(failure.message)
                assert output.token
                if text := gather(answer.feed(output.token.id, output.finish)).content:
                    yield text
        finally:
            engine.cancel(number)
            del self._unread[number]
            if not self._unread:
                engine.flush()

    def _step(self) -> None:
        outputs = self._engine.step()
        for output in outputs:
            self._unread.get(output.request_id, []).append(output)
        if not outputs and not self._engine.busy:
            time.sleep(POLL_SECONDS)


def _message(given: Mapping[str, Any]) -> Message:
    """Takes a message in the form of OpenAI's chat completions."""

    def call(call_id: str, name: str, arguments: object = "{}") -> Call:
        return Call(call_id, name, arguments if type(arguments) is str else json.dumps(arguments))

    try:
        role, content = given["role"], given.get("content") or ""
        return Message(
            "system" if role == "developer" else role,
            content if isinstance(content, str) else "".join(part["text"] for part in content),
            given.get("reasoning_content") or given.get("reasoning") or "",
            [call(c.get("id", ""), **c["function"]) for c in given.get("tool_calls") or ()],
            given.get("tool_call_id") or "",
            given.get("name") or "",
        )
    except (KeyError, TypeError, AttributeError):
        example = '{"role": "user", "content": "Hello"}'
        raise BadPrompt(f"{str(given)[:80]} is no text message. One is {example}.") from None


def _check_range(name: str, value: float | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise LaunchError(f"{name} is {value}. Use a number from {least} to {most:,}.")
