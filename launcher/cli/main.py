"""The `launch` command."""

import logging
import os
import sys

import click

from launcher import __version__
from launcher.cli import (
    agent,
    bench,
    chat,
    check,
    doctor,
    explain,
    export,
    fit,
    generate,
    profiles,
    pull,
    report,
    serve,
    service,
    soak,
    status,
    stored,
    tune,
)
from launcher.cli.help_text import check_not_misnamed, write_commands
from launcher.cli.options import PlanCommand
from launcher.errors import LaunchError

_EXAMPLES = """\b
Examples:
  launch serve mlx-community/Qwen3-8B-4bit --gpu-memory-utilization-gb 12
  launch explain ./my-model --profile m-series-64g --simulate
  launch fit Qwen/Qwen3-30B-A3B --bits 4,8
  launch bench --against mlx-lm

This machine's profile may replace a default: `launch explain --all` shows the values in force.
Each setting is also a key in a profile or launch.toml, and a variable: --parallel is
batch.parallel and LAUNCH_BATCH__PARALLEL. Exit status: 1 failed, 2 bad settings, 3 does not fit.
"""


class _Launch(PlanCommand, click.Group):
    """The top-level group. It accepts every setting, since `launch` alone means `launch serve`."""

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        write_commands(self.commands, formatter)

    def resolve_command(
        self, context: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not context.resilient_parsing:
            check_not_misnamed(args[0])
        return super().resolve_command(context, args)


@click.group(
    cls=_Launch,
    invoke_without_command=True,
    epilog=_EXAMPLES,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="mlx-launcher")
@click.pass_context
def launch(context: click.Context) -> None:
    """Serve a language model on MLX, inside a memory budget. With no command, it serves."""
    if context.invoked_subcommand is None:
        context.invoke(serve.serve)


for _command in (
    serve.serve,
    chat.chat,
    agent.agent,
    generate.generate,
    status.status,
    service.service,
    explain.explain,
    fit.fit,
    pull.pull,
    stored.list_models,
    stored.remove,
    profiles.profiles,
    check.check,
    bench.bench,
    tune.tune,
    soak.soak,
    report.report,
    export.export,
    doctor.doctor,
):
    launch.add_command(_command)


@launch.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a shell's completion script.

    Use it as: eval "$(launch completion bash)"
    """
    from click.shell_completion import shell_complete

    shell_complete(launch, {}, "launch", "_LAUNCH_COMPLETE", f"{shell}_source")


def main() -> None:
    """Run the command line, and turn a LaunchError into a message and an exit status."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("launcher").setLevel(logging.INFO)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        launch(prog_name="launch")
    except LaunchError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(error.exit_status)
