"""`launch agent`: start a coding agent on the running server."""

import os
import shlex
import shutil
import signal
from collections.abc import Mapping
from dataclasses import replace

import click

from launcher.cli.agent_setups import AGENTS, Endpoint, Setup
from launcher.cli.options import given_value
from launcher.cli.running import (
    KEY_VARIABLE,
    ClientCommand,
    RunningServer,
    find_server,
    text_models,
)
from launcher.errors import LaunchError

_MIN_CONTEXT = 32_768  # an agent's instructions and tools alone take a large part of this
_NO_KEY = "unused"  # agents insist on one
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


class _AgentCommand(ClientCommand):
    """Says where an option that was meant for the agent belongs."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(context, args)
        except click.NoSuchOption as error:
            raise click.UsageError(
                f"No such option: {error.option_name}. If it is the agent's, put -- before it."
            ) from None


@click.command(
    cls=_AgentCommand, epilog="Example: launch agent claude -- -p 'Explain this project'"
)
@click.argument("name", type=click.Choice(list(AGENTS)))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- ARGS]")
@click.option("--model", metavar="NAME", help="One of the server's models. Default: its default.")
@click.option("--print", "only_print", is_flag=True, help="Show the set-up, and start nothing.")
def agent(name: str, arguments: tuple[str, ...], model: str | None, only_print: bool) -> None:
    """Start a coding agent on the running server. ARGS go to the agent.

    It is set up through variables and flags alone, so none of its files is changed.
    """
    program = shutil.which(name)
    if not (program or only_print):
        raise LaunchError(
            f"{name} is not on the PATH. Install it with `npm install -g {AGENTS[name].package}`."
        )
    server = find_server()
    endpoint = _choose_endpoint(server, model or given_value("model.name"))
    setup = AGENTS[name].setup(endpoint, os.environ)
    setup = replace(setup, variables=setup.variables | _proxy_bypass(server.host, os.environ))
    command = [name, *setup.arguments, *arguments]
    if only_print:
        click.echo(_as_shell(setup, command, has_key=bool(server.api_key)))
        return
    assert program
    click.echo(
        f"Starting {name} on {endpoint.model} at {server.url}, context {endpoint.context:,}.",
        err=True,
    )
    environ = {key: value for key, value in os.environ.items() if key not in setup.unset}
    environ |= setup.variables | {setup.key_variable: setup.encode_key(server.api_key or _NO_KEY)}
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited
    try:
        os.execve(program, command, environ)
    except OSError as error:
        raise LaunchError(f"Cannot start {program}: {error.strerror}. Install it again.") from None


def _choose_endpoint(server: RunningServer, wanted: str | None) -> Endpoint:
    """Return the server's model `wanted`, or its default, once its context length is known."""
    from launcher.cli.render import print_warnings

    names = list(text_models(server.document("plan")))
    if not names:
        raise LaunchError(f"{server.url} has no model that writes text. Serve one that does.")
    if wanted not in (None, *names):
        raise click.UsageError(f"{server.url} has no model {wanted}. Use {' or '.join(names)}.")
    name = wanted or names[0]
    models = server.wait_until_started()["models"]
    context = next(model["context"] for model in models if model["name"] == name)
    if context < _MIN_CONTEXT:
        print_warnings(
            [
                f"{name} has a context of {context:,} tokens, and an agent needs about "
                f"{_MIN_CONTEXT:,} to work. `launch fit` shows models with more."
            ]
        )
    return Endpoint(server.url, name, context)


def _proxy_bypass(host: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Return variables that keep the prompts and the key away from a proxy, if one is set."""
    if not any(name.lower() in _PROXY_VARIABLES for name in environ):
        return {}
    bypassed = environ.get("no_proxy") or environ.get("NO_PROXY")
    if bypassed == "*":
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), f"{bypassed},{host}" if bypassed else host)


def _as_shell(setup: Setup, command: list[str], has_key: bool) -> str:
    """Return the set-up as shell commands, which refer to the key and never hold it."""
    key = f'"${{{KEY_VARIABLE}:?set it to the API key}}"' if has_key else _NO_KEY
    unset = [name for name in setup.unset if name in os.environ]
    words = [
        f"{setup.key_variable}={key}",
        *(f"{name}={shlex.quote(value)}" for name, value in setup.variables.items()),
        *([f"env -u {' -u '.join(unset)}"] if unset else []),
        shlex.join(command),
    ]
    return " \\\n".join(words)
