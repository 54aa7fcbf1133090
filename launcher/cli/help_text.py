"""What the top-level command says to a newcomer: its --help, and its answer to a wrong command."""

from collections.abc import Mapping

import click

# A command that is in no group is listed under "More".
_GROUPS = {
    "Choose a model": ("fit", "explain", "pull", "list", "rm"),
    "Run it": ("serve", "chat", "agent", "generate", "status", "service"),
    "Measure it": ("bench", "tune", "soak", "report"),
}
_FIRST_STEPS = (
    ("launch fit", "Rank good models for this machine."),
    ("launch serve MODEL", "Download one and serve it. Then, in another terminal:"),
    ("launch chat", "Talk to it, or"),
    ("launch agent claude", "run a coding agent on it."),
)
# Ollama's commands that have another name here.
_OTHER_NAMES = {
    "run": "launch chat MODEL",
    "ps": "launch status",
    "show": "launch explain MODEL",
    "ls": "launch list",
    "help": "launch --help",
}


def write_commands(commands: Mapping[str, click.Command], formatter: click.HelpFormatter) -> None:
    """Write the first steps, and then the commands by group, each with its whole first sentence."""
    with formatter.section("First steps"):
        formatter.write_dl(_FIRST_STEPS)
    grouped = {name for names in _GROUPS.values() for name in names}
    rest = tuple(name for name in commands if name not in grouped)
    for title, names in (_GROUPS | {"More": rest}).items():
        with formatter.section(title):
            formatter.write_dl(
                [
                    (name, commands[name].get_short_help_str(200))
                    for name in names
                    if name in commands
                ]
            )


def check_not_misnamed(name: str) -> None:
    """Raise with the right command if `name` is what another tool calls it."""
    if name in _OTHER_NAMES:
        raise click.UsageError(f"No such command {name!r}. Here that is `{_OTHER_NAMES[name]}`.")
    if name == "stop":
        raise click.UsageError(
            "No such command 'stop'. Ctrl-C ends `launch serve`, and `launch service uninstall` a "
            "service. --idle-timeout unloads a model that is unused."
        )
    if "/" in name:
        raise click.UsageError(f"No such command {name!r}. To serve a model: `launch serve MODEL`.")
