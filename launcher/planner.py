"""Probe the machine, merge the layers, size the model: the way to a Plan."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from platformdirs import user_cache_path

from launcher.engine.children.queries import device_facts, model_sizer
from launcher.hardware.detect import detect, own_profile, simulate, this_host
from launcher.hardware.machine import Hardware
from launcher.planning.plan import Plan, Sizer, build_plan
from launcher.settings.config import config_layers
from launcher.settings.layers import PROFILE_VARIABLE, Layer, environment_layers, flag_layer
from launcher.settings.merge import merge
from launcher.settings.profiles import Profile, load_profile, profile_layers

SIZING_SKIPPED = "Model sizing was skipped, because MLX has no working backend."


@dataclass(frozen=True)
class Planner:
    """The machine and the user's layers, read once. It can make many variants of one plan."""

    hardware: Hardware
    profile: Profile
    layers: tuple[Layer, ...]  # the config files, the environment and the flags
    environ: Mapping[str, str] = field(repr=False)
    sizer: Sizer | None  # None when MLX cannot run here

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
        hardware = detect(this_host(device_facts(environ)))
        sizer = None if hardware.mlx_problem else model_sizer(environ)
        planner = cls(hardware, chosen or own_profile(hardware), layers, environ, sizer)
        return planner.simulated() if simulated else planner

    def simulated(self) -> "Planner":
        return replace(self, hardware=simulate(self.profile))

    def on(self, hardware: Hardware) -> "Planner":
        """The same layers on another device of this machine, which picks its own profile."""
        picked = self.profile is own_profile(self.hardware)
        return replace(
            self, hardware=hardware, profile=own_profile(hardware) if picked else self.profile
        )

    def quantized(self, bits: int | None) -> "Planner":
        """For looking only: no such weights exist yet."""
        return replace(self, sizer=model_sizer(self.environ, bits)) if self.sizer and bits else self

    def with_layer(self, layer: Layer) -> "Planner":
        return replace(self, layers=(*self.layers, layer))

    def plan(
        self,
        *,
        size_default_model: bool = True,
        context: int | None = None,
        media_tokens: int = 0,
        advice: bool = True,
    ) -> Plan:
        hardware, profile = self.hardware, self.profile
        shipped = [each for each in profile.chain if each.shipped]
        own = shipped[-1] if hardware.simulated and shipped else own_profile(hardware)
        if own.hardware.family != hardware.family:
            own = own_profile(hardware)
        below, foreign = profile_layers(profile, own)
        merged = merge([*below, *self.layers])
        sized = size_default_model or merged["model.name"].value is not None
        warnings = _evidence_warnings(profile, hardware, merged["model.name"].value)
        if foreign:
            meant = shipped[-1] if shipped else profile
            warnings.append(
                f"The profile {meant.name} is for {meant.hardware.name or meant.hardware.family}, "
                f"and this is not one: it is {hardware.name} ({hardware.backend.name}). The "
                f"reserve, the limits and the backend's settings come from {own.name}."
            )
        if sized and not self.sizer:
            warnings.append(SIZING_SKIPPED)
        return build_plan(
            hardware,
            profile.name,
            merged,
            environ=self.environ,
            cache_folder=user_cache_path("mlx-launcher"),
            sizer=self.sizer if sized else None,
            context=context,
            media_tokens=media_tokens,
            advice=advice,
            warnings=warnings,
        )


def make_plan(
    overrides: Mapping[str, object] | None = None,
    *,
    profile: str | Path | None = None,
    config: str | Path | None = None,
    discover_config: bool = True,
    simulate: bool = False,
    context: int | None = None,
    environ: Mapping[str, str] | None = None,
) -> Plan:
    """Make the plan that `launch` would run. `overrides` maps dotted keys to values, as flags do.

    Raises SettingsError. A plan that does not fit is still returned: see `Plan.check_fits`.
    """
    planner = Planner.gather(
        overrides,
        profile=profile,
        config=config,
        discover_config=discover_config,
        simulated=simulate,
        environ=environ,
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
