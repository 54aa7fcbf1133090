"""The bounds in pyproject.toml admit the tested versions, and are tight for private APIs."""

import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.commands import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def bounds(name, platform):
    (specifier,) = (
        requirement.specifier
        for requirement in map(Requirement, PROJECT["dependencies"])
        if requirement.name == name
        and (not requirement.marker or requirement.marker.evaluate({"sys_platform": platform}))
    )
    return specifier


@pytest.mark.parametrize("name", ["uvicorn", "httptools", "mlx-lm"])
def test_a_package_whose_private_api_we_use_is_pinned_to_the_tested_series(name):
    tested = Version(metadata.version(name))
    assert tested in bounds(name, "darwin")
    for minor in (tested.minor - 1, tested.minor + 1):
        assert f"{tested.major}.{minor}.0" not in bounds(name, "darwin")


def test_a_mac_gets_no_older_mlx_than_linux_does():
    (floor,) = Requirement(PROJECT["optional-dependencies"]["cpu"][0]).specifier
    assert floor in set(bounds("mlx", "darwin"))
