"""Probe the machine, merge the layers, size the model: the way to a Plan."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from platformdirs import user_cache_path

from launcher.engine.entrypoints.queries import device_facts, model_sizer
from launcher.errors import Problem, SettingsError
from launcher.hardware.detect import detect, own_profile, simulate, this_host
from launcher.hardware.machine import Hardware
from launcher.instances import Instance, find_instances, overcommitment
from launcher.planning.cluster import rules
from launcher.planning.cluster.plan import NodeConfig, plan_cluster
from launcher.planning.multi_model.loadable import plan_loadable_models
from launcher.planning.multi_model.plan import build_multi_model_plan
from launcher.planning.plan import Plan, Sizer, build_plan
from launcher.settings.config import config_layers
from launcher.settings.layers import PROFILE_VARIABLE, Layer, environment_layers, flag_layer
from launcher.settings.merge import ResolvedSettings, merge
from launcher.settings.node_layers import declared_profile, node_layers, node_profile
from launcher.settings.profiles import Profile, load_profile, profile_layers
from launcher.settings.tables import Table, find_tables

SIZING_SKIPPED = "Model sizing was skipped, because MLX has no working backend."


@dataclass(frozen=True)
class Planner:
    """The machine and the user's layers, read once. It can make many variants of one plan."""

    hardware: Hardware
    profile: Profile
    layers: tuple[Layer, ...]  # the config files, the environment and the flags
    environ: Mapping[str, str] = field(repr=False)
    sizer: Sizer | None  # None when MLX cannot run here
    only: str | None = None  # the one of the [models] to plan for, alone
    neighbours: tuple[Instance, ...] = ()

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
        chosen, neighbours = chosen or own_profile(hardware), find_instances(hardware, environ)
        planner = cls(hardware, chosen, layers, environ, sizer, only, tuple(neighbours))
        return planner.simulated() if simulated else planner

    def simulated(self) -> "Planner":
        return replace(self, hardware=simulate(self.profile), neighbours=())

    def on(self, hardware: Hardware) -> "Planner":
        """The same layers on another device of this machine, which picks its own profile."""
        picked = self.profile is own_profile(self.hardware)
        profile = own_profile(hardware) if picked else self.profile
        neighbours = tuple(find_instances(hardware, self.environ))
        return replace(self, hardware=hardware, profile=profile, neighbours=neighbours)

    def quantized(self, bits: int | None) -> "Planner":
        """For looking only: no such weights exist yet."""
        return replace(self, sizer=model_sizer(self.environ, bits)) if self.sizer and bits else self

    def with_layer(self, layer: Layer) -> "Planner":
        return replace(self, layers=(*self.layers, layer))

    def tables(self) -> list[Table]:
        """The [models] in force, or just the one that was chosen."""
        tables = find_tables([*self._profile_layers()[0], *self.layers])
        chosen = [table for table in tables if self.only in (None, table.name)]
        if self.only is not None and not chosen:
            names = ", ".join(table.name for table in tables)
            fix = f"Use one of {names}." if names else "None are in force, so leave it out."
            raise SettingsError(Problem("--only", "", f"{self.only!r} is not in [models]. {fix}"))
        return chosen

    def check_no_cluster(self) -> None:
        if (nodes := self._seat(False).merged["cluster.nodes"]).value:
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
        seat, tables = self._seat(size_default_model), self.tables()
        merged, build = seat.merged, seat.build
        if merged["cluster.nodes"].value and media_tokens:
            raise SettingsError(Problem("--media-tokens", "", "it plans for one machine only."))
        if merged["cluster.nodes"].value:
            plan = self._plan_cluster(merged, size_default_model, context)
        elif tables and self.sizer and not self.only:
            build = partial(build, advice=False)
            if leave_out_broken:
                plan = plan_loadable_models(tables, build)
            else:
                plan = build_multi_model_plan(tables, build, context, media_tokens, advice)
        else:
            plan = build(merged, context=context, media_tokens=media_tokens, advice=advice)
        neighbours = () if plan.hardware.simulated else self.neighbours
        crowding = overcommitment(neighbours, plan.budget.bytes, self.hardware.pool_bytes)
        return replace(plan, warnings=(*plan.warnings, *crowding))

    def _plan_cluster(
        self, merged: ResolvedSettings, size_default_model: bool, context: int | None
    ) -> Plan:
        """Only a machine that says which rank it is takes the place of what is declared."""
        nodes, rank = merged["cluster.nodes"], merged["cluster.rank"].value
        if self.tables():
            message = "a cluster serves one model. Use model.name in place of [models]."
            raise SettingsError(Problem(nodes.where, "cluster.nodes", message))
        rules.check_rank(merged)

        def seat(number: int, own: bool) -> NodeConfig:
            declared = declared_profile(self.profile, nodes, number)
            is_here = own and rank is not None and not self.hardware.simulated
            node = replace(
                self,
                hardware=self.hardware if is_here else simulate(declared),
                profile=node_profile(self.profile, declared),
                layers=node_layers(self.layers, nodes, number, own),
            )
            return replace(node._seat(size_default_model), profile=declared.name)

        seats = [seat(number, False) for number in range(len(nodes.value))]
        return plan_cluster(seats, seat(rank or 0, True), context)

    def _seat(self, size_default_model: bool) -> NodeConfig:
        hardware, profile = self.hardware, self.profile
        (below, own), tables = self._profile_layers(), self.tables()
        first = next((table for table in tables if table.default or self.only), None)
        merged = first.merged if first else merge([*below, *self.layers])
        sized = size_default_model or merged["model.name"].value is not None
        warnings = _evidence_warnings(profile, hardware, merged["model.name"].value)
        if own:
            meant = next((each for each in reversed(profile.chain) if each.shipped), profile)
            warnings.append(
                f"The profile {meant.name} is for {meant.hardware.name or meant.hardware.family}, "
                f"and this is not one: it is {hardware.name} ({hardware.backend.name}). The "
                f"reserve, the limits and the backend's settings come from {own.name}."
            )
        if sized and not self.sizer:
            warnings.append(SIZING_SKIPPED)
        if not merged["cluster.nodes"].value:
            warnings += rules.check_alone(merged)
        sizer = self.sizer if sized else None
        build = partial(
            build_plan,
            hardware,
            profile.name,
            environ=self.environ,
            cache_folder=user_cache_path("mlx-launcher"),
            sizer=sizer,
            warnings=warnings,
        )
        return NodeConfig(profile.name, hardware, merged, sizer, build)

    def _profile_layers(self) -> tuple[list[Layer], Profile | None]:
        """And this machine's own profile, if the chosen one is for another kind."""
        hardware = self.hardware
        shipped = [each for each in self.profile.chain if each.shipped]
        own = shipped[-1] if hardware.simulated and shipped else own_profile(hardware)
        if own.hardware.family != hardware.family:
            own = own_profile(hardware)
        layers, foreign = profile_layers(self.profile, own)
        return layers, own if foreign else None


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
    """A tuned profile's values hold for the model and the machine that it was tuned on."""
    actual = {"model": model or hardware.backend.default_model, "hardware": hardware.name}
    return [
        f"{each.name} was tuned on the {key} {tuned}, not on {value}. Run `launch tune` again."
        for each in profile.chain
        for key, value in actual.items()
        if (tuned := each.header.evidence.get(key, value)) != value
    ]
