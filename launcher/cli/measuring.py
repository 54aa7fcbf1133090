"""The options and the output that `bench`, `tune` and `soak` share."""

import importlib.util
import json
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from launcher.cli.options import (
    check_not_config,
    gather_planner,
    json_option,
    one_model,
    path_option,
    real_path,
)
from launcher.settings.layers import Origin

if TYPE_CHECKING:
    from launcher.planner import Planner
    from launcher.tuning.results import Result
    from launcher.tuning.saved import SavedResult
    from launcher.tuning.tables import Table

_COUNT = click.IntRange(1, 10**7)
_TEXTS = ("Workload", "Note", "Against", "Outcome", "B is")  # columns that align to the left


def _combined(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Combine click decorators into one, keeping their order in --help."""

    def apply(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def gather_for_timing() -> "Planner":
    """Return the planner for a benchmark, with n-gram drafts off unless the user set them.

    Completions of synthetic prompts are repetitive, so n-gram speculation would inflate every
    figure.
    """
    planner = one_model(gather_planner())
    key = "model.lookup_tokens"
    if replace(planner, sizer=None).plan().merged.set_by_user(key):
        return planner
    reason = "answers to made-up prompts repeat themselves"
    return planner.with_layer({key: Origin(0, "derived", reason, shipped=True)})


def count_option(flags: str, default: int | None, text: str) -> Callable[[Any], Any]:
    return click.option(
        *flags.split(), type=_COUNT, default=default, metavar="N", help=text, show_default=True
    )


length_options = _combined(
    count_option("--prompt-tokens", 256, "Tokens in an ordinary prompt."),
    count_option("--max-tokens", 128, "Tokens in an answer."),
    count_option("--long-tokens", None, "The longest prompt, or the shared prefix."),
    count_option("--repeats", 3, "Measured rounds."),
)
report_option = path_option("--report", help="Write an HTML page with charts.")
output_options = _combined(report_option, json_option)
result_option = path_option("--output", help="Write the result as JSON.")


def progress(message: str) -> None:
    click.echo(message, err=True)


def check_outputs(*paths: Path | None) -> None:
    """Raise if an output cannot be written. The last path is that of the HTML report.

    This runs before the measurement, so that a bad path does not lose its result.
    """
    if paths[-1] and not importlib.util.find_spec("matplotlib"):
        raise click.UsageError("--report needs matplotlib: pip install matplotlib.")
    outputs = list(filter(None, paths))
    if len(set(map(real_path, outputs))) < len(outputs):
        raise click.UsageError("Two outputs name the same file. Give each its own.")
    for path in outputs:
        check_not_config(path)
        if os.path.exists(path.expanduser()):
            if not os.access(path.expanduser(), os.W_OK):
                raise click.UsageError(f"Cannot write {path}: it is read-only. Choose another.")
            if not path.expanduser().is_file():
                continue  # /dev/stdout or a pipe is written in place
        folder = next(parent for parent in real_path(path).parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise click.UsageError(f"Cannot write {path}. Choose a folder that you can write to.")


def deliver(
    result: "Result", output: Path | None, report: Path | None, as_json: bool
) -> "SavedResult":
    """Print a result as tables or as JSON, and write the files that were asked for."""
    from launcher import atomic
    from launcher.tuning.saved import SavedResult
    from launcher.tuning.verdicts import verdict

    if output:
        result.write(output)
    document = result.document()
    saved = SavedResult.model_validate(document)
    if as_json:
        print(json.dumps(document, indent=1), flush=True)
        progress("\n".join(verdict(saved)))
    else:
        print_result(saved)
    if report:
        from launcher.tuning.report import render

        atomic.write_text(report, render(saved))
    return saved


def print_result(result: "SavedResult") -> None:
    from launcher.tuning.tables import tables
    from launcher.tuning.verdicts import verdict

    print(f"{result.setup}\n{result.software}")
    print_tables(tables(result), verdict(result))


def print_tables(shown: list["Table"], sentences: list[str]) -> None:
    """Print tables, then their legend on stderr, and then the verdict, so that it comes last."""
    from launcher.cli.render import print_table
    from launcher.tuning.tables import legend

    for headers, rows in shown:
        print()
        numeric = [index for index, name in enumerate(headers) if index and name not in _TEXTS]
        print_table(headers, rows, right=numeric)
    sys.stdout.flush()
    progress("".join(f"\n{name:<17} {text}" for name, text in legend(shown).items()))
    print("", *sentences, sep="\n", flush=True)
