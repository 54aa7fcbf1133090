"""`launch generate`: answer one prompt in the terminal."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from launcher.cli.answer_view import AnswerView
from launcher.cli.options import PlanCommand, gather_planner, one_model
from launcher.cli.running import Refusal
from launcher.errors import LaunchError


@click.command(cls=PlanCommand, epilog="Example: launch generate 'Name three rivers.'")
@click.argument("prompt")
@click.option(
    "--image",
    "images",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    metavar="FILE",
    help="A PNG, JPEG, WebP or GIF for a model that sees images. May be repeated.",
)
@click.option("--max-tokens", type=click.IntRange(1), help="The longest answer.")
@click.option(
    "--temperature",
    type=click.FloatRange(0, 2),
    help="Default: that of the settings, or else the model's own.",
)
@click.option("--seed", type=int, help="Makes a sampled answer repeatable.")
def generate(prompt: str, images: tuple[Path, ...], **sampling: Any) -> None:
    """Answer one prompt, on a running server if it has the model. A PROMPT of - reads stdin."""
    _print_answer(_answer(_read_prompt(prompt), images, sampling))


def _read_prompt(prompt: str) -> str:
    data = sys.stdin.buffer.read() if prompt == "-" else os.fsencode(prompt)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        source = "The prompt on stdin" if prompt == "-" else "The prompt"
        offset = error.start + len(data) - len(error.object)  # utf-8-sig's offsets skip the BOM
        raise click.UsageError(
            f"{source} is not UTF-8 text: byte {offset + 1} is 0x{data[offset]:02x}. "
            "Convert it first, for example with iconv."
        ) from None
    if not text:
        raise click.UsageError("The prompt is empty.")
    return text


def _answer(text: str, images: Sequence[Path], sampling: dict[str, Any]) -> Iterator[object]:
    """Yield the answer's events, from a running server or else from an engine in this process."""
    from launcher.cli.remote_model import find_remote_model

    if remote := find_remote_model():
        try:
            yield from remote.chat(
                [{"role": "user", "content": _content(text, images)}], **sampling
            )
        except Refusal as refusal:
            if images or "no chat template" not in str(refusal):
                raise
            yield from remote.complete(text, **sampling)
        return
    from launcher.api import Generator
    from launcher.cli.announce import announce
    from launcher.instances import hold_budget
    from launcher.ipc.parent import shun_pytorch

    shun_pytorch()
    plan = announce(one_model(gather_planner()))
    with hold_budget(plan):
        yield from Generator(plan).events(text, images=images, **sampling)


def _content(text: str, images: Sequence[Path]) -> object:
    """Return the content of a chat message, with the pictures before the text."""
    from launcher.images.encoded import data_url

    parts = [
        {"type": "image_url", "image_url": {"url": data_url(path.read_bytes())}} for path in images
    ]
    return [*parts, {"type": "text", "text": text}] if parts else text


def _print_answer(events: Iterable[object]) -> None:
    """Print the answer. If it has no text, print nothing on stdout, and raise with the reason."""
    from launcher.text.parsing.events import End, Reasoning, Text

    view = AnswerView(exact_in_pipe=True)
    blank_start: str | None = ""  # held back until it proves to be the start of an answer
    has_thought = False
    is_cut_off = False
    try:
        for event in events:
            match event:
                case Reasoning(piece):
                    has_thought = True
                    view.thinking(piece)
                case Text(piece) if blank_start is not None and not piece.strip():
                    blank_start += piece
                case Text(piece):
                    view.text((blank_start or "") + piece)
                    blank_start = None
                case End("length"):
                    is_cut_off = True
    finally:
        view.end_line()
    if blank_start is None:
        return
    activity = "was still thinking" if has_thought else "had written no text"
    if is_cut_off:
        raise LaunchError(
            f"There is no answer: the model {activity} at the limit of tokens. Raise --max-tokens, "
            "or the context."
        )
    ending = "ended after its thinking" if has_thought else "wrote no text"
    raise LaunchError(f"There is no answer: the model {ending}. Try again, or reword the prompt.")
