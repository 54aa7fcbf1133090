"""`launch chat`: a conversation in the terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from launcher.cli.answer_view import AnswerView, note, printable
from launcher.cli.options import PlanCommand, gather_planner, given_value, one_model
from launcher.cli.running import POLL_SECONDS, Refusal, RunningServer
from launcher.errors import LaunchError

if TYPE_CHECKING:
    from launcher.cli.remote_model import RemoteModel

_HELP = (
    "Enter sends, and Alt-Enter starts a new line. Ctrl-C stops an answer. /clear forgets the "
    "conversation. Ctrl-D or /exit leaves."
)
_EXITS = ("/exit", "/quit", "/bye")
_OLLAMA_COMMANDS = ("/set", "/show", "/load", "/save")  # other text after a slash is a message


@click.command(cls=PlanCommand, epilog="Example: launch chat mlx-community/Qwen3-8B-4bit")
@click.argument("model", required=False)
@click.argument("prompt", nargs=-1, metavar="")  # as `ollama run` takes, to be refused with advice
@click.option("--system", metavar="TEXT", help="A system message to begin with.")
def chat(model: str | None, prompt: tuple[str, ...], system: str | None) -> None:
    """Talk to a model: on the running server if there is one, and otherwise loaded for this.

    MODEL is a hub id, a folder, or a name from [models].
    """
    from launcher.cli.remote_model import find_remote_model

    if prompt:
        raise click.UsageError("For one answer, run `launch generate --model MODEL PROMPT`.")
    if model and given_value("model.name") not in (None, model):
        raise click.UsageError("Name the model once: as an argument, or with --model.")
    opening = [{"role": "system", "content": system}] if system else []
    if remote := find_remote_model(model, strict=True):
        converse(remote, opening)
        return
    with _private_server(model) as remote:
        converse(remote, opening)


@contextmanager
def _private_server(model: str | None) -> Iterator["RemoteModel"]:
    """Serve the model on a free loopback port, until the context ends."""
    from launcher.checkpoint import fetch_models
    from launcher.cli.announce import announce
    from launcher.cli.remote_model import RemoteModel
    from launcher.ipc.child import Child
    from launcher.settings.layers import flag_layer
    from launcher.tuning.servers import free_ports

    planner = gather_planner()
    if model in [table.name for table in planner.tables()]:
        planner = replace(planner, only=model)
    elif model:
        planner = planner.with_layer(flag_layer({"model.name": model}))
    plan = announce(one_model(planner))
    fetch_models(plan.settings)  # here, where its progress is seen
    server = RunningServer("127.0.0.1", free_ports(1)[0], plan.settings.server.api_key)
    resolved = plan.merged
    for key, value in (("server.host", server.host), ("server.port", server.port)):
        resolved = resolved.derive(key, value, "a server for one chat")
    note("Loading the model. It is unloaded when you leave.")
    with Child("server.child", plan.inherited) as child:
        child.send(replace(plan, merged=resolved))
        while server.is_starting():
            child.check()
            time.sleep(POLL_SECONDS)
        yield RemoteModel(server, plan.fit.model_spec.name)


def converse(remote: "RemoteModel", opening: list[dict[str, str]]) -> None:
    """Answer each line of input, with the conversation so far, until the user leaves."""
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        note(_HELP)
    history = list(opening)
    for line in _typed_messages() if is_interactive else _piped_messages():
        command = line.strip()
        if command in _EXITS:
            return
        if command == "/clear":
            history = list(opening)
            note("The conversation is forgotten.")
        elif command in ("/help", "/?"):
            note(_HELP)
        elif is_interactive and command.partition(" ")[0] in _OLLAMA_COMMANDS:
            note("There is no such command here. Settings are flags, such as --system and --temp.")
        elif command:
            try:
                history += _take_turn(remote, history, line, is_interactive)
            except LaunchError as error:
                if not is_interactive:
                    raise
                is_full = isinstance(error, Refusal) and error.code == "context_length_exceeded"
                fix = " /clear starts a new conversation." if is_full else ""
                click.echo(printable(f"Error: {error}{fix}"), err=True)
        if command and is_interactive:
            click.echo()


def _take_turn(
    remote: "RemoteModel", history: list[dict[str, str]], text: str, is_interactive: bool
) -> list[dict[str, str]]:
    """Stream one answer, and return the messages to add to the history.

    An answer that was stopped stays as far as it came. If it had no text yet, the question is
    dropped too, since many chat templates demand that the two sides alternate.
    """
    from launcher.cli.remote_model import Speed
    from launcher.text.parsing.events import End, Reasoning, Text

    question = {"role": "user", "content": text}
    answer = {"role": "assistant", "content": "", "reasoning_content": ""}
    view = AnswerView()
    notes = []
    try:
        with closing(remote.chat([*history, question])) as events:
            for event in events:
                match event:
                    case Reasoning(piece):
                        answer["reasoning_content"] += piece
                        view.thinking(piece)
                    case Text(piece):
                        answer["content"] += piece
                        view.text(piece)
                    case End("length"):
                        notes.append("The answer was cut off at the limit of tokens.")
                    case Speed():
                        notes.append(str(event))
    except KeyboardInterrupt:
        if not is_interactive:
            raise
        notes.append("Stopped.")
    finally:
        view.end_line()
    has_answer = bool(answer["content"].strip())
    if not has_answer:
        notes.append("There was no answer, so the conversation goes on without this question.")
    note("\n".join(notes))
    return [question, answer] if has_answer else []


def _typed_messages() -> Iterator[str]:
    """Yield what the user types or pastes. Ctrl-C discards it, and Ctrl-D ends the input."""
    read = _line_editor()
    while True:
        try:
            yield read()
        except KeyboardInterrupt:
            note("Ctrl-D leaves.")
        except EOFError:
            return


def _line_editor() -> Callable[[], str]:
    """Return a function that reads one message. Earlier ones are recalled, but never saved."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("escape", "enter")
    def new_line(event: Any) -> None:
        event.current_buffer.insert_text("\n")

    output = create_output(always_prefer_tty=True)
    session: PromptSession[str] = PromptSession(key_bindings=keys, output=output)
    return partial(session.prompt, ">>> ")


def _piped_messages() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise click.UsageError(
                f"Line {number} on stdin is not UTF-8 text. Convert it first, as with iconv."
            ) from None
