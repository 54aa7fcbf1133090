"""MLX finds compiled kernels by name alone, so each version and GPU needs its own folder."""

from importlib import metadata

from launcher.hardware.detect import detect
from launcher.settings.sizes import GIB
from tests.support import machines
from tests.support.plans import plan_for


def kernel_folder(root, major, environ=None):
    device = machines.cuda_device("NVIDIA Example", 24 * GIB, 24 * GIB, major)
    hardware = detect(machines.host(root, device=device))
    plan = plan_for(profile="cuda", hardware=hardware, environ=environ)
    return plan.engine_environ["MLX_PTX_CACHE_DIR"]


def test_each_version_and_architecture_has_its_own_folder(tmp_path, monkeypatch):
    for version, major in (("0.32.5", 8), ("0.32.5", 9), ("0.32.6", 9)):
        monkeypatch.setattr(metadata, "version", {"mlx": version}.__getitem__)
        assert kernel_folder(tmp_path, major).endswith(f"/kernels/mlx-{version}-sm_{major}0")


def test_the_users_folder_is_used_as_it_is(tmp_path):
    assert kernel_folder(tmp_path, 9, {"MLX_PTX_CACHE_DIR": "/jit"}) == "/jit"
