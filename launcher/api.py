"""The Python API: run the engine in the caller's process, with text going in and out."""

import json
import os
import time
from collections import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import count
from typing import Any

from launcher.checkpoint import fetch_models
from launcher.engine.core.process_setup import prepare_process
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.images import Pixels
from launcher.engine.protocol.request import EngineOutput, Request, SamplingParams
from launcher.engine.scheduling.memory_monitor import POLL_SECONDS
from launcher.errors import DoesNotFit, LaunchError
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import make_gauge
from launcher.images.items import add_picture, image_items
from launcher.images.reader import ImageReader, ImageSource, read_data_url
from launcher.planning.plan import Plan
from launcher.text.conversation import Call, Conversation, Message
from launcher.text.parsing.events import Event, Text
from launcher.text.parsing.output_decoder import OutputDecoder
from launcher.text.processor import Processor
from launcher.text.prompt import BadPrompt


class Generator:
    """Loads a plan's model and generates completions. Create it before importing MLX.

    The whole process counts against the budget.
    """

    def __init__(self, plan: Plan) -> None:
        plan.check_runs_in_process("generate")
        config = EngineConfig.from_plan(plan)
        prepare_process(config)
        from launcher.engine.core.startup import start_engine

        folders = fetch_models(plan.settings)
        self._processor = Processor.from_settings(folders[0], plan.fit.model_spec, plan.settings)
        gauge = make_gauge(plan.hardware, this_host({}))
        self._engine, engine_info = start_engine(config, folders, lambda: gauge([os.getpid()]))
        if "thinking_budget" in self._processor.sampling_defaults:
            self._engine.scheduler.vocabulary = self._processor.vocabulary
        self._max_model_len = engine_info.capacity.max_model_len
        self._request_ids = count()
        self._image_reader = ImageReader(plan.fit.model_spec, plan.settings.media)
        # By request id, the outputs that each open stream has yet to yield.
        self._unread: dict[int, list[EngineOutput]] = {}

    def stream(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        images: Sequence[ImageSource] = (),
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Sequence[str] = (),
    ) -> Iterator[str]:
        """Yield the completion of a user's message, or of a list of messages, without reasoning.

        A model with no chat template continues the text instead. Streams that are open at the
        same time, and are read in turn, share the engine's batches. The plan's [defaults] apply
        to what the arguments leave open. `images` are paths, or the bytes of files, and go before
        the text of the last message.
        """
        events = self.events(
            prompt,
            images=images,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            stop=stop,
        )
        with closing(events):
            yield from (event.text for event in events if isinstance(event, Text) and event.text)

    def events(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        images: Sequence[ImageSource] = (),
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Sequence[str] = (),
    ) -> abc.Generator[Event, None, None]:
        """Like `stream`, but yield every event: the text, the reasoning, and why it ended."""
        processor = self._processor
        engine = self._engine
        _check_range("max_tokens", max_tokens, 1, 2**40)
        _check_range("temperature", temperature, 0, 2)
        _check_range("top_p", top_p, 0, 1)
        pictures: list[Pixels] = []
        if isinstance(prompt, str) and not (images or processor.tokenizer.has_chat_template):
            encoded = processor.encode_text(prompt, self._max_model_len)
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            conversation = self._conversation(messages, images, pictures)
            encoded = processor.encode_chat(conversation, self._max_model_len)
        sampling = SamplingParams.over(
            processor.sampling_defaults, temperature=temperature, top_p=top_p, seed=seed
        )
        decoder = OutputDecoder(processor, encoded, [stop] if isinstance(stop, str) else stop)
        request_id = next(self._request_ids)
        unread: list[EngineOutput] = []
        self._unread[request_id] = unread
        engine.add(
            Request(
                request_id,
                encoded.tokens,
                self._token_limit(max_tokens, len(encoded.tokens)),
                sampling,
                processor.stop_tokens,
                encoded.boundaries,
                reasoning_markers=encoded.reasoning_markers,
                mm_items=image_items(encoded, pictures),
            )
        )
        try:
            while not decoder.finish:
                while not unread:
                    self._step()
                output = unread.pop(0)
                if failure := output.failure:
                    error_type = LaunchError if failure.code == "engine_error" else DoesNotFit
                    raise error_type(failure.message)
                assert output.token
                yield from decoder.feed(output.token.id, output.finish)
        finally:
            engine.cancel(request_id)
            del self._unread[request_id]
            if not self._unread:
                engine.flush()

    def _conversation(
        self,
        messages: Sequence[Mapping[str, Any]],
        images: Sequence[ImageSource],
        pictures: list[Pixels],
    ) -> Conversation:
        """Convert the messages, and append their pictures and the `images` to `pictures`."""

        def mark(source: ImageSource) -> str:
            self._image_reader.check_count(len(pictures) + 1)
            return add_picture(pictures, self._image_reader.read(source)).mark

        parsed = [_parse_message(message, mark) for message in messages]
        images = [images] if isinstance(images, str | bytes | os.PathLike) else images
        if images and parsed:
            parsed[-1] = replace(
                parsed[-1], content="".join(map(mark, images)) + parsed[-1].content
            )
        return Conversation(parsed)

    def _token_limit(self, max_tokens: int | None, prompt_length: int) -> int | None:
        """Return `max_tokens`, or else defaults.max_tokens where the context has room for it."""
        default = self._processor.defaults.max_tokens
        fits = default and prompt_length + default < self._max_model_len
        return max_tokens or (default if fits else None)

    def _step(self) -> None:
        """Run one engine step, and queue each output for its stream."""
        outputs = self._engine.step()
        for output in outputs:
            self._unread.get(output.request_id, []).append(output)
        if not outputs and not self._engine.busy:
            time.sleep(POLL_SECONDS)


def _parse_message(message: Mapping[str, Any], mark: Callable[[bytes], str]) -> Message:
    """Convert a message from the format of OpenAI's chat completions.

    `mark` takes a picture's file, and returns the text that stands for it.
    """

    def text_of(part: Mapping[str, Any]) -> str:
        match part:
            case {"image_url": str(url) | {"url": str(url)}}:
                return mark(read_data_url(url))
        text: str = part["text"]
        return text

    def make_call(call_id: str, name: str, arguments: object = "{}") -> Call:
        return Call(call_id, name, arguments if type(arguments) is str else json.dumps(arguments))

    try:
        role = message["role"]
        content = message.get("content") or ""
        tool_calls = message.get("tool_calls") or ()
        return Message(
            "system" if role == "developer" else role,
            content if isinstance(content, str) else "".join(map(text_of, content)),
            message.get("reasoning_content") or message.get("reasoning") or "",
            [make_call(call.get("id", ""), **call["function"]) for call in tool_calls],
            message.get("tool_call_id") or "",
            message.get("name") or "",
        )
    except (KeyError, TypeError, AttributeError):
        example = '{"role": "user", "content": "Hello"}'
        raise BadPrompt(f"{str(message)[:80]} is no text message. One is {example}.") from None


def _check_range(name: str, value: float | None, minimum: int, maximum: int) -> None:
    if value is not None and not minimum <= value <= maximum:
        raise LaunchError(f"{name} is {value}. Use a number from {minimum} to {maximum:,}.")
