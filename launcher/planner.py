"""Make a Plan: probe the machine, merge the layers of settings, and size the model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from platformdirs import user_cache_path

from launcher.engine.entrypoints.queries import device_facts, model_sizer
from launcher.errors import Problem, SettingsError
from launcher.hardware.chips import with_bandwidth
from launcher.hardware.detect import (
    detect,
    own_profile,
    simulate,
    this_host,
    with_profile_bandwidth,
)
from launcher.hardware.machine import Hardware
from launcher.instances import Instance, find_instances, overcommitment
from launcher.planning.cluster import rules
from launcher.planning.cluster.plan import NodeConfig, plan_cluster
from launcher.planning.model_warning import ModelWarning
from launcher.planning.multi_model.loadable import plan_loadable_models
from launcher.planning.multi_model.plan import build_multi_model_plan
from launcher.planning.plan import Plan, Sizer, build_plan
from launcher.settings.config import config_layers
from launcher.settings.layers import PROFILE_VARIABLE, Layer, environment_layers, flag_layer
from launcher.settings.merge import ResolvedSettings, merge
from launcher.settings.node_layers import declared_profile, node_layers, node_profile
from launcher.settings.profiles import Profile, load_profile, profile_layers
from launcher.settings.tables import Table, find_tables

_SIZING_SKIPPED = ModelWarning("Model sizing was skipped, because MLX has no working backend.")


@dataclass(frozen=True)
class Planner:
    """The machine and the user's settings, read once, from which many plans can be made."""

    hardware: Hardware
    profile: Profile
    layers: tuple[Layer, ...]  # the config files, the environment and the flags
    environ: Mapping[str, str] = field(repr=False)
    sizer: Sizer | None  # None when MLX cannot run here
    only: str | None = None  # the name of one of the [models], to plan for it alone
    neighbours: tuple[Instance, ...] = ()  # other `launch` processes that use the same memory pool

    @classmethod
    def gather(
        cls,
        overrides: Mapping[str, object] | None = None,
        *,
        profile: str | Path | None = None,
        config: str | Path | None = None,
        discover_config: bool = True,
        simulated: bool = False,
        environ: Mapping[str, str] | None = None,
        only: str | None = None,
        hardware: Hardware | None = None,
    ) -> "Planner":
        """Read the config files, the environment and the profile, and probe the machine."""
        environ = dict(os.environ if environ is None else environ)
        layers = (
            *config_layers(Path(config) if config else None, discover_config, environ),
            *environment_layers(environ),
            flag_layer(overrides or {}),
        )
        name = profile or environ.get(PROFILE_VARIABLE)
        chosen = (
            load_profile(str(name), "--profile" if profile else PROFILE_VARIABLE) if name else None
        )
        hardware = hardware or detect(this_host(device_facts(environ)))
        sizer = None if hardware.mlx_problem else model_sizer(environ)
        chosen = chosen or own_profile(hardware)
        hardware = with_profile_bandwidth(hardware, chosen)
        neighbours = find_instances(hardware, environ)
        planner = cls(hardware, chosen, layers, environ, sizer, only, tuple(neighbours))
        return planner.simulated() if simulated else planner

    def simulated(self) -> "Planner":
        """Return a planner for the machine that the profile declares."""
        return replace(self, hardware=simulate(self.profile), neighbours=())

    def on(self, hardware: Hardware) -> "Planner":
        """Return a planner for another device of this machine.

        If the profile is the default for the current device, the new device gets its own default.
        """
        is_default_profile = self.profile is own_profile(self.hardware)
        profile = own_profile(hardware) if is_default_profile else self.profile
        neighbours = tuple(find_instances(hardware, self.environ))
        return replace(self, hardware=hardware, profile=profile, neighbours=neighbours)

    def quantized(self, bits: int | None) -> "Planner":
        """Return a planner that sizes models as if quantized to `bits`.

        Its plans are only for reports, since no such weights exist yet.
        """
        return replace(self, sizer=model_sizer(self.environ, bits)) if self.sizer and bits else self

    def with_chip(self, chip: float | str | None) -> "Planner":
        """Return a planner that estimates speed for a chip, given by its name or its GB/s."""
        return replace(self, hardware=with_bandwidth(self.hardware, chip, "--chip"))

    def with_layer(self, layer: Layer) -> "Planner":
        return replace(self, layers=(*self.layers, layer))

    def tables(self) -> list[Table]:
        """Return the tables of [models] that are in force, or just the one that `only` names."""
        tables = find_tables([*self._profile_layers()[0], *self.layers])
        chosen = [table for table in tables if self.only in (None, table.name)]
        if self.only is not None and not chosen:
            names = ", ".join(table.name for table in tables)
            fix = f"Use one of {names}." if names else "None are in force, so leave it out."
            raise SettingsError(Problem("--only", "", f"{self.only!r} is not in [models]. {fix}"))
        return chosen

    def has_cluster(self) -> bool:
        return bool(self._node_config(False).merged["cluster.nodes"].value)

    def check_no_cluster(self) -> None:
        """Raise if the settings describe a cluster, for commands that work on one machine."""
        nodes = self._node_config(False).merged["cluster.nodes"]
        if nodes.value:
            message = (
                "this command works on one machine. Serve the cluster with --rank on each node, "
                "and measure it with `launch bench --url`, which needs no profile."
            )
            raise SettingsError(Problem(nodes.where, "cluster.nodes", message))

    def plan(
        self,
        *,
        size_default_model: bool = True,
        context: int | None = None,
        media_tokens: int = 0,
        advice: bool = True,
        leave_out_broken: bool = False,
    ) -> Plan:
        """Make the plan for one model, for several models or for a cluster, as the settings say.

        Without `size_default_model`, only a model that the settings name is sized. With
        `leave_out_broken`, those of several models that cannot load are left out.
        """
        node_config = self._node_config(size_default_model)
        tables = self.tables()
        resolved = node_config.merged
        build = node_config.build
        if resolved["cluster.nodes"].value and media_tokens:
            raise SettingsError(Problem("--media-tokens", "", "it plans for one machine only."))
        if resolved["cluster.nodes"].value:
            plan = self._plan_cluster(resolved, size_default_model, context)
        elif tables and self.sizer and not self.only:
            build = partial(build, advice=False)
            requires = self.profile.requires
            if leave_out_broken:
                plan = plan_loadable_models(tables, build, requires)
            else:
                plan = build_multi_model_plan(
                    tables, build, requires, context, media_tokens, advice
                )
        else:
            plan = build(resolved, context=context, media_tokens=media_tokens, advice=advice)
        neighbours = () if plan.hardware.simulated else self.neighbours
        crowding = overcommitment(neighbours, plan.budget.bytes, self.hardware.pool_bytes)
        return replace(plan, warnings=(*plan.warnings, *crowding))

    def _plan_cluster(
        self, resolved: ResolvedSettings, size_default_model: bool, context: int | None
    ) -> Plan:
        """Plan every node for its declared hardware.

        This machine's detected hardware replaces a node's only if cluster.rank says which node it
        is.
        """
        nodes = resolved["cluster.nodes"]
        rank = resolved["cluster.rank"].value
        if self.tables():
            message = "a cluster serves one model. Use model.name in place of [models]."
            raise SettingsError(Problem(nodes.where, "cluster.nodes", message))
        rules.check_rank(resolved)

        def node_config(node_rank: int, is_local: bool) -> NodeConfig:
            """Return one node's configuration. Only the local node gets the user's own settings."""
            declared = declared_profile(self.profile, nodes, node_rank)
            is_here = is_local and rank is not None and not self.hardware.simulated
            node = replace(
                self,
                hardware=self.hardware if is_here else simulate(declared),
                profile=node_profile(self.profile, declared),
                layers=node_layers(self.layers, nodes, node_rank, is_local),
            )
            return replace(node._node_config(size_default_model), profile=declared.name)

        node_configs = [node_config(node_rank, False) for node_rank in range(len(nodes.value))]
        return plan_cluster(node_configs, node_config(rank or 0, True), context)

    def _node_config(self, size_default_model: bool) -> NodeConfig:
        """Merge the settings, and bind `build_plan` to this machine."""
        hardware = self.hardware
        profile = self.profile
        profile_settings, fallback = self._profile_layers()
        tables = self.tables()
        first = next((table for table in tables if table.default or self.only), None)
        resolved = first.resolved if first else merge([*profile_settings, *self.layers])
        wants_model = size_default_model or resolved["model.name"].value is not None
        warnings = _evidence_warnings(profile, hardware, resolved["model.name"].value)
        if fallback:
            intended = next(
                (ancestor for ancestor in reversed(profile.chain) if ancestor.shipped), profile
            )
            warnings.append(
                f"The profile {intended.name} is for "
                f"{intended.hardware.name or intended.hardware.family}, "
                f"and this is not one: it is {hardware.name} ({hardware.backend.name}). The "
                f"reserve, the limits and the backend's settings come from {fallback.name}."
            )
        if wants_model and not self.sizer:
            warnings.append(_SIZING_SKIPPED)
        if not resolved["cluster.nodes"].value:
            warnings += rules.check_alone(resolved)
        sizer = self.sizer if wants_model else None
        build = partial(
            build_plan,
            hardware,
            profile.name,
            environ=self.environ,
            cache_folder=user_cache_path("mlx-launcher"),
            sizer=sizer,
            warnings=warnings,
        )
        return NodeConfig(profile.name, hardware, resolved, sizer, build)

    def _profile_layers(self) -> tuple[list[Layer], Profile | None]:
        """Return the profile's layers, and the profile that filled in for it, if any.

        This machine's default profile fills in when the chosen one is for another kind of hardware.
        """
        hardware = self.hardware
        shipped = [ancestor for ancestor in self.profile.chain if ancestor.shipped]
        native = shipped[-1] if hardware.simulated and shipped else own_profile(hardware)
        if native.hardware.family != hardware.family:
            native = own_profile(hardware)
        layers, is_foreign = profile_layers(self.profile, native)
        return layers, native if is_foreign else None


def make_plan(
    overrides: Mapping[str, object] | None = None,
    *,
    profile: str | Path | None = None,
    config: str | Path | None = None,
    discover_config: bool = True,
    simulate: bool = False,
    context: int | None = None,
    environ: Mapping[str, str] | None = None,
    only: str | None = None,
) -> Plan:
    """Make the plan that `launch` would run. `overrides` maps dotted keys to values, as flags do.

    `only` names one of the [models], to plan for it alone.
    Raises SettingsError. A plan that does not fit is still returned: see `Plan.check_fits`.
    """
    planner = Planner.gather(
        overrides,
        profile=profile,
        config=config,
        discover_config=discover_config,
        simulated=simulate,
        environ=environ,
        only=only,
    )
    return planner.plan(context=context)


def _evidence_warnings(profile: Profile, hardware: Hardware, model: str | None) -> list[str]:
    """Warn about each profile that was tuned on another model or another machine."""
    actual = {"model": model or hardware.backend.default_model, "hardware": hardware.name}
    return [
        f"{ancestor.name} was tuned on the {key} {tuned}, not on {value}. Run `launch tune` again."
        for ancestor in profile.chain
        for key, value in actual.items()
        if (tuned := ancestor.header.evidence.get(key, value)) != value
    ]
