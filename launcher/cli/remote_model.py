"""Choose a running server's model for `chat` and `generate`, and stream its answers."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import click

from launcher.cli.options import given_value
from launcher.cli.running import (
    ADDRESS_KEYS,
    NoServer,
    RunningServer,
    known_servers,
    text_models,
    user_layers,
)
from launcher.errors import LaunchError
from launcher.settings.merge import ResolvedSettings, merge
from launcher.settings.tables import find_tables
from launcher.text.parsing.events import End, Event, Reasoning, Text

# Together these say which model answers. Once one is named, even an unset one must match.
_IDENTITY_KEYS = ("model.name", "model.revision", "model.adapter", "model.chat_template")
# These change an answer too, but matter only if the user set them.
_PRECISION_KEYS = ("model.dtype", "kv.bits", "kv.max_size", "kv.max_context")
_REQUEST_FIELDS = {"thinking_budget": "thinking_token_budget"}  # other [defaults] keep their names


@dataclass(frozen=True)
class Speed:
    """The server's timings of one answer."""

    timings: Mapping[str, Any]

    def __str__(self) -> str:
        timings = self.timings
        rate = timings.get("predicted_per_second")
        answer = f"{timings['predicted_n']:,} tokens" + (
            f" at {rate:,.1f} a second" if rate else ""
        )
        cached = f", {timings['cache_n']:,} cached" if timings["cache_n"] else ""
        num_prompt_tokens = timings["prompt_n"] + timings["cache_n"]
        seconds = timings["prompt_ms"] / 1000
        return f"{answer}; prompt of {num_prompt_tokens:,} tokens in {seconds:,.2f} s{cached}"


Events = Generator[Event | Speed, None, None]


@dataclass(frozen=True)
class RemoteModel:
    """A model on a running server, and the fields that each of our requests to it carries."""

    server: RunningServer
    name: str
    fields: Mapping[str, Any] = field(default_factory=dict)

    def chat(self, messages: Sequence[Mapping[str, Any]], **fields: Any) -> Events:
        return self._events("/v1/chat/completions", messages=messages, **fields)

    def complete(self, prompt: str, **fields: Any) -> Events:
        """Continue a text. It has no thinking, so the user's default budget is turned off."""
        return self._events("/v1/completions", prompt=prompt, thinking_token_budget=-1, **fields)

    def _events(self, path: str, **fields: Any) -> Events:
        given = {name: value for name, value in fields.items() if value is not None}
        body = {"model": self.name, "stream_options": {"include_usage": True}, **self.fields}
        for chunk in self.server.stream(path, body | given):
            for choice in chunk["choices"]:
                delta = choice.get("delta", {})
                if reasoning := delta.get("reasoning_content"):
                    yield Reasoning(reasoning)
                if text := delta.get("content") or choice.get("text"):
                    yield Text(text)
                if choice["finish_reason"]:
                    yield End(choice["finish_reason"])
            if chunk.get("timings"):
                yield Speed(chunk["timings"])


def find_remote_model(model: str | None = None, *, strict: bool = False) -> RemoteModel | None:
    """Return a running model that answers as one loaded with the user's settings would, or None.

    If the settings name no model, any server's default will do. With `strict`, a server that cannot
    be asked is an error, and otherwise it is passed over with a note.
    """
    layers = user_layers({"model.name": model} if model else {})
    only = given_value("only")
    tables = [table for table in find_tables(layers) if table.name == only or not only]
    if only and not tables:
        return None  # planning reports it
    tables.sort(key=lambda table: not table.default)
    resolved = merge(layers)
    failures = []
    notes = []
    for server in known_servers(resolved):
        try:
            plan = server.document("plan")
        except LaunchError as error:
            is_expected = any(given_value(key) for key in ADDRESS_KEYS)
            failures += [error] if is_expected or not isinstance(error, NoServer) else []
            continue
        models = text_models(plan)
        # A default that only embeds or reranks gives way to the next of the user's [models].
        usable = [table for table in tables if table.name not in plan["models"].keys() - models]
        wanted = (usable or tables)[0].resolved if tables else resolved
        for name, settings in models.items():
            if not (key := _first_difference(wanted, name, settings)):
                server.wait_until_started()
                click.echo(f"Using {name} at {server.url}.", err=True)
                return RemoteModel(server, name, _request_fields(wanted))
            notes.append(f"{name} at {server.url} has another {key}.")
    if strict and failures:
        raise failures[0]
    if notes or failures:
        click.echo(" ".join([*map(str, failures), *notes, "Loading the model here."]), err=True)
    return None


def _first_difference(
    wanted: ResolvedSettings, name: str, settings: Mapping[str, Any]
) -> str | None:
    """Return a setting in which the server's model `name` is not what the user asked for."""
    wanted_name = wanted["model.name"].value
    is_servers_own_name = wanted_name == name != settings["model.name"]["value"]
    for key in filter(settings.__contains__, (*_IDENTITY_KEYS, *_PRECISION_KEYS)):
        if is_servers_own_name and key == "model.name":
            continue
        must_match = key in _IDENTITY_KEYS and wanted_name and not is_servers_own_name
        row = settings[key]
        # Planning may have replaced the value that the server was given.
        given = [row, *row["overrides"][:1]] if row["layer"] == "derived" else [row]
        is_same = wanted[key].value in (origin["value"] for origin in given)
        if (must_match or wanted.set_by_user(key)) and not is_same:
            return key
    return None


def _request_fields(wanted: ResolvedSettings) -> dict[str, Any]:
    """Return the user's [defaults] as request fields, since the server may have others."""
    names = [key.partition(".")[2] for key in wanted.history if key.startswith("defaults.")]
    return {
        _REQUEST_FIELDS.get(name, name): wanted[f"defaults.{name}"].value
        for name in names
        if wanted.set_by_user(f"defaults.{name}")
    }
