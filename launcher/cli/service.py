"""`launch service`: run this plan in the background, as a launchd or systemd user unit."""

import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from launcher.cli.options import PlanCommand, gather_planner, given_value
from launcher.cli.running import POLL_SECONDS, RunningServer
from launcher.cli.service_units import Program, ServiceManager, this_manager
from launcher.errors import LaunchError
from launcher.settings.config import user_config_file
from launcher.settings.declarations import DECLARATIONS, SECRETS
from launcher.settings.layers import PROFILE_VARIABLE, Layer, parse_layer
from launcher.settings.masking import MASK, is_secret_name

if TYPE_CHECKING:
    from launcher.planner import Planner
    from launcher.planning.plan import Plan

# A service inherits nothing from the shell. These say where its files, libraries and GPU are.
_FOLDER_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_ASSETS_CACHE", "CUDA_HOME", "CUDA_PATH", "ROCM_PATH"),
    *("XDG_CACHE_HOME", "XDG_STATE_HOME"),
)
_CARRIED_VARIABLES = (
    *_FOLDER_VARIABLES,
    *("HF_HUB_OFFLINE", "PYTHONPATH", "LD_LIBRARY_PATH", "OPENBLAS_NUM_THREADS"),
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION"),
)
_HEADING = "# Written by `launch service install`, which replaces it when run again.\n"


@dataclass(frozen=True)
class _Service:
    """A plan, and the program and the settings file with which a unit makes it again."""

    plan: "Plan"
    program: Program
    values: Mapping[str, Any]  # by dotted key, secrets included


@click.group()
def service() -> None:
    """Keep a server running in the background, with launchd or systemd."""


@service.command(cls=PlanCommand, epilog="Example: launch service install Qwen/Qwen3-8B")
@click.argument("model", required=False)
def install(model: str | None) -> None:
    """Download the model, write a unit for these settings, and start it now and at each login."""
    from launcher import atomic
    from launcher.checkpoint import fetch_models

    manager = this_manager()
    manager.check_available()
    described = _describe(gather_planner(model=model), manager)
    plan = described.plan
    for engine_plan in plan.engine_plans:  # here, with the user's token and a progress bar
        fetch_models(engine_plan.settings, engine_plan.fit.model_spec.files)
    _make_way(plan, manager)
    _set_aside_users_unit(manager)
    atomic.write_bytes(_settings_path(), _settings_text(described.values).encode(), private=True)
    atomic.write_text(manager.unit_path, manager.unit(described.program))
    click.echo(f"Wrote {manager.unit_path} and {_settings_path()}.", err=True)
    manager.start()
    if not plan.cluster:  # a rank is ready only once all the others run
        click.echo(f"Ready at {_wait_until_ready(plan, manager).url}/v1", err=True)
    click.echo(f"{manager.login_hint}\n{manager.log_hint}", err=True)


@service.command()
def uninstall() -> None:
    """Stop the service, and remove its unit and its settings. The models stay."""
    manager = this_manager()
    if not manager.unit_path.exists():
        raise LaunchError(f"No service is installed: there is no {manager.unit_path}.")
    manager.stop()
    _set_aside_users_unit(manager)
    for path in (manager.unit_path, _settings_path()):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise LaunchError(f"Cannot remove {path}: {error.strerror}.") from None
    click.echo("The service is stopped and removed.", err=True)


@service.command("print", cls=PlanCommand)
@click.argument("model", required=False)
def print_unit(model: str | None) -> None:
    """Print the unit that `install` would write, and on stderr its settings, with keys masked."""
    manager = this_manager()
    described = _describe(gather_planner(model=model), manager)
    masks = {secret.key: MASK for secret in SECRETS if secret.key in described.values}
    settings_text = _settings_text({**described.values, **masks})
    click.echo(f"# {_settings_path()}\n{settings_text}\n# {manager.unit_path}", err=True)
    click.echo(manager.unit(described.program), nl=False)


def _make_way(plan: "Plan", manager: ServiceManager) -> None:
    """Stop an earlier service, and check that the port is free. If it is not, put that one back.

    Otherwise a server in some terminal would answer, and pass for the new service.
    """
    from server.run import bind

    is_installed = manager.unit_path.exists()
    if is_installed:
        click.echo("Stopping the service that was installed before.", err=True)
        manager.stop()
    try:
        if not plan.settings.cluster.rank:
            bind(plan).close()
    except LaunchError:
        if is_installed:
            manager.start()
        raise


def _set_aside_users_unit(manager: ServiceManager) -> None:
    """Rename a unit that `install` did not write, since its settings may be nowhere else."""
    path = manager.unit_path
    try:
        if not path.exists() or _settings_path().name.encode() in path.read_bytes():
            return
        backups = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
        backup = path.rename(next(backup for backup in backups if not os.path.lexists(backup)))
    except OSError as error:
        raise LaunchError(f"Cannot move {path}: {error.strerror}. Move it yourself.") from None
    click.echo(f"The unit that you wrote yourself is kept as {backup}.", err=True)


def _describe(planner: "Planner", manager: ServiceManager) -> _Service:
    """Make the plan, check that it can be served, and work out how a unit makes it again."""
    from launcher.cli.render import print_warnings
    from server.run import check_guarded

    if planner.hardware.mlx_problem:
        raise LaunchError(planner.hardware.mlx_problem)
    planner = replace(planner, layers=(_installed_secrets(), *planner.layers))
    plan = planner.plan()
    plan.check_runs_when_idle()  # an earlier service may still hold the memory
    if not plan.settings.cluster.rank:
        check_guarded(plan)
    if not plan.settings.server.port:
        raise click.UsageError("A service needs a port that clients know. Give --port another.")
    values = _user_values(planner)
    drain_seconds = min(plan.settings.server.drain_timeout, manager.max_drain_seconds)
    if drain_seconds < plan.settings.server.drain_timeout:
        values["server.drain_timeout"] = drain_seconds
        if plan.merged.set_by_user("server.drain_timeout"):
            print_warnings([f"launchd leaves server.drain_timeout only {drain_seconds:g} s."])
    command = [sys.executable, "-P", "-m", "launcher", "serve"]
    command += ["--no-config", "--config", str(_settings_path())]
    if given_value("profile") or planner.environ.get(PROFILE_VARIABLE):
        profile = planner.profile
        command += ["--profile", profile.name if profile.shipped else str(profile.path.absolute())]
    if planner.only:
        command += ["--only", planner.only]
    variables = _variables(planner.environ)
    if plan.hardware.compiler:  # a service has another PATH, and would lose the CPU kernels
        variables["CXX"] = os.path.abspath(plan.hardware.compiler)
    elif "CXX" in planner.environ:
        variables["CXX"] = planner.environ["CXX"]
    return _Service(plan, Program(command, variables, drain_seconds), values)


def _installed_secrets() -> Layer:
    """Return the installed service's keys, so that installing anew never leaves it without one."""
    from launcher.settings.saving import secrets_in

    path = _settings_path()
    return parse_layer("config", [(key, raw, str(path)) for key, raw in secrets_in(path).items()])


def _user_values(planner: "Planner") -> dict[str, Any]:
    """Return what the config files, the variables and the flags set, for one file to hold."""
    from launcher.settings.merge import merge
    from launcher.settings.saving import layer_values
    from launcher.settings.table_keys import SHORT_KEYS, table_key

    values = layer_values(planner.layers)
    # In one file a table's value would win over the flag or variable that now overrides it.
    keys_in_table = {key: short_key for short_key, key in SHORT_KEYS.items()}
    for table in planner.tables():
        for key, origin in table.layer.items():
            if table.resolved[key] != origin and table.resolved[key].layer != "derived":
                values.pop(table_key(table.name, keys_in_table.get(key, key)), None)
    resolved = merge(planner.layers)
    secrets = {secret.key: resolved[secret.key].value for secret in SECRETS}
    return values | {key: value for key, value in secrets.items() if value}


def _variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that the plan depends on, other than those that are settings."""
    settings = {declaration.option.mlx_variable for declaration in DECLARATIONS.values()}
    return {
        name: os.path.abspath(os.path.expanduser(value)) if name in _FOLDER_VARIABLES else value
        for name, value in sorted(environ.items())
        if value
        and (name in _CARRIED_VARIABLES or name.startswith("MLX_"))
        and name not in settings
        and not is_secret_name(name)
    }


def _settings_path() -> Path:
    return user_config_file(os.environ).with_name("service.toml").absolute()


def _settings_text(values: Mapping[str, Any]) -> str:
    import tomli_w

    from launcher.settings.saving import settings_document

    return _HEADING + tomli_w.dumps(settings_document(values))


def _wait_until_ready(plan: "Plan", manager: ServiceManager) -> RunningServer:
    settings = plan.settings.server
    server = RunningServer.at(settings.host, settings.port, settings.api_key)
    click.echo("Waiting for the model to load. Ctrl-C leaves the service running.", err=True)
    while server.is_starting():
        if not manager.is_running():
            raise LaunchError(f"The service is installed, but did not start. {manager.log_hint}")
        time.sleep(POLL_SECONDS)
    return server
