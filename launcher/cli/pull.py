"""`launch pull`: say whether a model fits, download it, and perhaps quantize it."""

import shlex
import signal
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from launcher.cli.options import WEIGHT_BITS, PlanCommand, gather_planner
from launcher.errors import DoesNotFit, LaunchError

if TYPE_CHECKING:
    from launcher.planner import Planner
    from launcher.planning.plan import Plan


class _PullCommand(PlanCommand):
    """Takes the model as an argument."""

    left_out = ("only", "model.name")


@click.command(cls=_PullCommand, epilog="Example: launch pull Qwen/Qwen3-8B --bits 4")
@click.argument("model")
@click.option("--bits", type=WEIGHT_BITS, help="Also quantize it, under the name MODEL:Nbit.")
@click.option("--force", is_flag=True, help="Download it even if it cannot be served here.")
def pull(model: str, bits: str | None, force: bool) -> None:
    """Say whether a model fits, then download it, or update it to the hub's latest commit."""
    from launcher.checkpoint import converted

    source, bits_in_name = converted.split_name(model)
    if bits_in_name and (bits or str(bits_in_name) not in WEIGHT_BITS.choices):
        raise click.UsageError(f"Name the original model and its bits: {source} --bits 4.")
    for signal_number in (signal.SIGTERM, signal.SIGHUP):  # clean up as after Ctrl-C
        if signal.getsignal(signal_number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(signal_number, signal.default_int_handler)
    converted.clear_unfinished()
    planner = gather_planner(model=source)
    if planner.hardware.mlx_problem:
        raise LaunchError(planner.hardware.mlx_problem)
    name = pull_model(planner, int(bits) if bits else bits_in_name, force)
    click.echo(name)


def pull_model(planner: "Planner", bits: int | None, force: bool) -> str:
    """Bring the planner's model onto this machine, and return the name that serves it."""
    from launcher.checkpoint import converted, fetch_models, is_on_hub
    from launcher.checkpoint.download import download
    from launcher.settings.layers import Origin

    planner = _without_other_models_parts(planner)
    wanted = replace(planner, sizer=None).plan().settings.model
    name = str(wanted.name)
    commit = _latest_commit(name, wanted.revision) if is_on_hub(name) else None
    if commit:  # so that what is sized is what is downloaded
        planner = planner.with_layer({"model.revision": Origin(commit, "cli", "the hub")})
    if bits:
        _check_quantizable(planner.plan(advice=False))
    plan = planner.quantized(bits).plan()
    _report_fit(plan, force)
    _report_vision(plan, bits)
    if commit:
        download(name, commit, wanted.revision, () if bits else plan.fit.model_spec.files)
    draft = plan.settings.model.draft
    if draft and is_on_hub(draft) and (draft_commit := _latest_commit(draft, None)):
        download(draft, draft_commit, None)
    folder = fetch_models(plan.settings, () if bits else plan.fit.model_spec.files)[0]
    if bits:
        _quantize(plan, folder, bits, wanted.revision)
    served_name = converted.make_name(name, bits) if bits else name
    pin = ["--revision", wanted.revision] if wanted.revision and not bits else []
    click.echo(f"Serve it with: launch serve {shlex.join([served_name, *pin])}", err=True)
    if bits and is_on_hub(name):
        click.echo(f"It does not need the original, which `launch rm {name}` removes.", err=True)
    return served_name


def _without_other_models_parts(planner: "Planner") -> "Planner":
    """Leave out the draft and the adapter of a config file that is about another model."""
    from launcher.settings.layers import flag_layer
    from launcher.settings.merge import merge

    resolved = merge([*(profile.layer for profile in planner.profile.chain), *planner.layers])
    name, *overridden = resolved.history["model.name"]
    if not overridden or overridden[0].value == name.value:
        return planner
    keys = [key for key in ("model.draft", "model.adapter") if resolved[key].layer != "cli"]
    return planner.with_layer(flag_layer(dict.fromkeys(keys, "none")))


def _latest_commit(name: str, revision: str | None) -> str | None:
    """Return the commit to download, or None if the hub is out of reach and the cache must do."""
    from launcher.checkpoint import fetch
    from launcher.checkpoint.download import latest_commit
    from launcher.checkpoint.hub_errors import HubUnreachable
    from launcher.cli.render import print_warnings

    try:
        return latest_commit(name, revision)
    except HubUnreachable:
        fetch(name, revision)  # raises unless the cache holds it
        print_warnings([f"The hub is out of reach, so {name} stays as it is in the cache."])
        return None


def _check_quantizable(plan: "Plan") -> None:
    """Refuse what mlx-lm cannot load, and affine weights, which it would copy unchanged."""
    model_spec = plan.fit.model_spec
    if model_spec.task != "generate":
        raise click.UsageError(
            f"Only models that generate text are quantized, and the task of {model_spec.name} is "
            f"{model_spec.task}. Leave out --bits."
        )
    if (model_spec.quantization or "").endswith("-bit"):
        raise click.UsageError(
            f"{model_spec.name} is {model_spec.quantization} already. Leave out --bits, or name "
            "the original release."
        )


def _report_fit(plan: "Plan", force: bool) -> None:
    """Print whether the model fits. Unless `force` is set, raise if it cannot be served here."""
    from launcher.cli.plan_view import headline
    from launcher.cli.render import console
    from launcher.cli.speed_view import describe_rate
    from launcher.reports.explain import explain

    document = explain(plan)
    console(stderr=True).print(headline(document | document["model"]), soft_wrap=True)
    if document["speed"] and document["model"]["fits"] and document["model"]["servable"]:
        click.echo(f"Estimated speed: {describe_rate(document['speed'])}.", err=True)
    assert plan.model
    if force:
        return
    ending = "Its weights were not downloaded. --force downloads them anyway."
    if plan.model.problem:
        raise LaunchError(ending)
    if plan.model.shortfall:
        raise DoesNotFit(f"{plan.model.shortfall}\n{ending}")


def _report_vision(plan: "Plan", bits: int | None) -> None:
    """Warn if a vision model will see no images, here or, once it is quantized, anywhere."""
    from launcher.cli.render import print_warnings

    model_spec = plan.fit.model_spec
    if not (reason := model_spec.vision_off_reason):
        return
    if bits and not model_spec.available_vision:
        print_warnings([f"The quantized model will have no vision tower: {reason}."])
    else:
        print_warnings([f"Served like this, it sees no images: {reason}."])


def _quantize(plan: "Plan", source: Path, bits: int, revision: str | None) -> None:
    """Quantize the model in `source` in a child process, unless that was done before."""
    from launcher.checkpoint import converted, local
    from launcher.checkpoint.download import check_disk_space
    from launcher.engine.protocol.config import EngineConfig
    from launcher.instances import hold_budget
    from launcher.ipc.child import Child, ChildEnded

    model_spec = (plan.cluster and plan.cluster.model_spec) or plan.fit.model_spec
    name = converted.make_name(model_spec.name, bits)
    checksum = None if model_spec.revision else local.checksum(source)
    provenance = converted.Provenance(
        name, model_spec.name, revision, model_spec.revision, checksum
    )
    destination = converted.folder_of(name)
    assert destination
    if destination.exists():
        existing = converted.read_provenance(destination)
        if (existing.commit, existing.checksum) == (provenance.commit, provenance.checksum):
            return
        raise LaunchError(
            f"{name} exists, and was made from other weights ({existing.commit or existing.source}"
            f"). To make it anew, first run `launch rm {shlex.quote(name)}`."
        )
    tower_bytes = model_spec.available_vision.weights_bytes if model_spec.available_vision else 0
    check_disk_space(destination, model_spec.weights_bytes + tower_bytes)
    with (
        hold_budget(plan),
        converted.creating(provenance) as folder,
        Child("launcher.engine.entrypoints.converter", plan.engine_environ, quiet=False) as child,
    ):
        try:
            child.send((EngineConfig.from_plan(plan), source, folder, bits))
            child.receive()
        except ChildEnded as error:
            raise LaunchError(f"Quantizing failed, and nothing was kept: {error}.") from None
