"""The prompt cache's folder: private, bounded, and shared between processes."""

import os
import shutil
import stat
import subprocess
import sys
from contextlib import suppress

import pytest

from launcher.engine.scheduling.kv_offload.folder import CacheFolder, size_on_disk
from launcher.planning.disk_cache import transfer_bytes
from launcher.settings.sizes import KIB, MIB
from tests.support.commands import environment
from tests.support.plans import plan_for

WRITER = """
import os, resource, signal, sys
from pathlib import Path
from launcher.engine.scheduling.kv_offload.folder import CacheFolder
folder = CacheFolder(Path(sys.argv[1]), 2**20)
def write():
    return folder.write(f"{os.urandom(16).hex()}/a.page", [bytes(50_000)], ())
"""


def writer(path, code):
    return subprocess.Popen([sys.executable, "-c", WRITER + code, path], env=environment())


def name(number):
    return f"{number:032x}/a.page"


def size_of(folder):
    with folder._locked():
        return sum(path.stat().st_blocks * 512 for path in folder.root.glob("*/*"))


def test_two_processes_keep_one_limit(tmp_path):
    folder = CacheFolder(tmp_path, MIB)
    sizes = []
    writers = [writer(tmp_path, "assert all(write() for _ in range(300))") for _ in range(2)]
    while any(process.poll() is None for process in writers):
        sizes.append(size_of(folder))
        with suppress(subprocess.TimeoutExpired):
            writers[0].wait(0.002)
    assert [process.returncode for process in writers] == [0, 0]
    assert 0.8 * MIB < max(*sizes, size_of(folder)) <= MIB


@pytest.mark.parametrize("handler", ["SIG_DFL", "SIG_IGN"], ids=["killed", "no space"])
def test_a_write_that_stops_halfway_leaves_nothing(tmp_path, handler):
    code = f"""
signal.signal(signal.SIGXFSZ, signal.{handler})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
write()"""
    assert writer(tmp_path, code).wait()
    folder = CacheFolder(tmp_path, MIB)
    assert (folder.root / "scratch").exists() == (handler == "SIG_DFL")
    folder.recount()
    assert os.listdir(folder.root) == ["lock"]
    assert folder.write(name(0), [b"x"], ())


def test_a_lower_limit_removes_the_oldest_of_our_files_and_no_others(tmp_path):
    (tmp_path / "notes.txt").write_bytes(bytes(MIB))
    folder = CacheFolder(tmp_path, MIB)
    for number in range(5):
        folder.write(name(number), [bytes(KIB)], ())
    folder.touch({name(number): 10**18 - number for number in range(5)})
    CacheFolder(tmp_path, 2 * size_on_disk(KIB)).recount()
    assert [number for number in range(5) if folder.has(name(number))] == [0, 1]
    assert len(os.listdir(folder.root)) == 3
    assert (tmp_path / "notes.txt").exists()


def test_an_entry_does_not_push_out_its_own_files(tmp_path):
    folder = CacheFolder(tmp_path, 3 * size_on_disk(KIB))
    file_names = [name(number) for number in range(5)]
    written = [folder.write(file_name, [bytes(KIB)], file_names) for file_name in file_names]
    assert written == [True] * 3 + [False] * 2


def test_files_are_private_and_the_folder_may_be_deleted(tmp_path):
    before = os.umask(0)
    try:
        folder = CacheFolder(tmp_path / "cache", MIB)
        shutil.rmtree(tmp_path / "cache")
        assert folder.write(name(0), [b"x"], ())
    finally:
        os.umask(before)
    paths = [folder.root, *folder.root.rglob("*")]
    assert [stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths] == [0] * 4


def test_transfers_have_a_ledger_line_and_reduce_the_memory_for_requests(tiny):
    off, on = (plan_for(tiny("hybrid"), {"prompt_cache.disk": size}) for size in (0, "1GiB"))
    lines = [{line.name: line.bytes for line in plan.model.ledger} for plan in (off, on)]
    assert lines[1].keys() - lines[0].keys() == {"disk transfers"}
    assert lines[1]["disk transfers"] == off.fit.available_bytes(999) - on.fit.available_bytes(999)
    assert lines[1]["disk transfers"] == transfer_bytes(on.fit.model_spec) > 0
    assert "mlx-launcher" in on.settings.prompt_cache.dir


@pytest.mark.parametrize(
    ("family", "setting", "reason"),
    [
        ("dense", {"prompt_cache.enabled": False}, "the prompt cache is off"),
        ("dense", {"prompt_cache.limit": 0}, "the prompt cache is off"),
        ("dense", {"prompt_cache.disk": "100KiB"}, "the shortest entry takes over 256"),
        ("chunked", {}, "not held in blocks"),
    ],
)
def test_a_disk_that_could_hold_nothing_is_turned_off_in_the_plan(tiny, family, setting, reason):
    plan = plan_for(tiny(family), {"prompt_cache.disk": "1GiB", **setting})
    assert plan.settings.prompt_cache.disk == plan.fit.transfer_bytes == 0
    assert any(reason in warning for warning in plan.warnings)


def test_a_relative_folder_is_resolved_against_its_profile(tiny, tmp_path):
    (tmp_path / "own.toml").write_text('extends = "cpu"\n[prompt_cache]\ndir = "kept"\n')
    plan = plan_for(tiny(), profile=tmp_path / "own.toml")
    assert plan.settings.prompt_cache.dir == str(tmp_path / "kept")
