"""A cache folder that breaks, is locked or is crowded costs a miss at most, by simulation."""

import fcntl
import os
import shutil
import subprocess
import time
import tracemalloc
from array import array
from contextlib import contextmanager
from random import Random

import pytest

from launcher.engine.protocol.request import Request
from launcher.engine.scheduling.kv_offload import block_index, folder
from launcher.engine.scheduling.kv_offload.block_file import SavedBlock
from launcher.engine.scheduling.kv_offload.block_index import BlockIndex
from launcher.engine.scheduling.kv_offload.folder import CacheFolder, size_on_disk
from launcher.memory.model_spec import FULL_ATTENTION
from launcher.settings.sizes import KIB, MIB
from launcher.text.tokens import common_prefix
from tests.support.plans import engine_for, run
from tests.support.simulation import CACHES, Simulation

WARNING = "The prompt cache cannot write to"


def cached_tokens(simulation, prompt):
    simulation.add(Request(simulation.now, prompt, 2))
    simulation.drain()
    assert simulation.outputs[-1].finish == "length"
    return simulation.outputs[-1].cached_tokens


@contextmanager
def read_only(path):
    """Make `path` an empty, read-only folder. Root ignores permissions, so it needs chattr."""
    shutil.rmtree(path)
    path.mkdir()
    lock = ["chmod", "a-w"]
    unlock = ["chmod", "u+w"]
    if os.geteuid() == 0:
        lock = ["chattr", "+i"]
        unlock = ["chattr", "-i"]
    if not shutil.which(lock[0]) or subprocess.run([*lock, path]).returncode:
        pytest.skip("root cannot make a folder read-only here")
    try:
        yield
    finally:
        subprocess.run([*unlock, path], check=True)


@contextmanager
def replaced_by_a_file(path):
    shutil.rmtree(path)
    path.touch()
    yield
    path.unlink()


@contextmanager
def linked_to_a_missing_volume(path):
    shutil.rmtree(path)
    path.symlink_to(path.with_name("unmounted") / "cache")
    yield
    path.unlink()


@contextmanager
def locked_by_another_server(path):
    with open(path / "prompt-blocks/lock", "a") as lock, pytest.MonkeyPatch.context() as patch:
        patch.setattr(folder, "LOCK_WAIT_SECONDS", 0.05)
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.mark.parametrize("when", ["before the start", "while it runs"])
@pytest.mark.parametrize(
    "fault", [read_only, replaced_by_a_file, linked_to_a_missing_volume, locked_by_another_server]
)
def test_a_broken_folder_is_one_warning_and_is_used_again_once_mended(
    tmp_path, caplog, fault, when
):
    path = tmp_path / "cache"
    simulation = Simulation(64).use_disk(path)
    cached_tokens(simulation, [9] * 300)
    with fault(path):
        if when == "before the start":
            simulation = Simulation(64).use_disk(path)
        assert [cached_tokens(simulation, [token] * 300) for token in (1, 2, 1)] == [0, 0, 288]
    assert caplog.text.count(f"{WARNING} {path}") == 1
    cached_tokens(simulation, [3] * 300)
    assert cached_tokens(Simulation(64).use_disk(path), [3] * 300) == 288


def test_a_real_engine_starts_and_serves_without_its_folder(tiny, tmp_path, caplog):
    (tmp_path / "file").touch()
    settings = {"prompt_cache.disk": "1GiB", "prompt_cache.dir": str(tmp_path / "file")}
    outputs = run(engine_for(tiny(), settings), [Request(0, [1] * 70, 1)])
    assert outputs[0][-1].finish == "length"
    assert WARNING in caplog.text and "Not a directory" in caplog.text


def test_another_users_folder_is_neither_read_nor_written(tmp_path, monkeypatch, caplog):
    cached_tokens(Simulation(64).use_disk(tmp_path), [1] * 300)
    files = set(tmp_path.rglob("*"))
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    assert cached_tokens(Simulation(64).use_disk(tmp_path), [1] * 400) == 0
    assert "belongs to another user" in caplog.text
    assert set(tmp_path.rglob("*")) == files


def test_a_held_lock_is_waited_for_only_once(tmp_path, monkeypatch):
    """So a shutdown's queue of writes takes one wait, however long it is."""
    cache_folder = CacheFolder(tmp_path, MIB)
    with locked_by_another_server(tmp_path):
        with pytest.raises(TimeoutError, match="another process holds its lock"):
            cache_folder.recount()
        monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited again"))
        with pytest.raises(TimeoutError):
            cache_folder.write(f"{0:032x}/a.page", [b"x"], ())


def crowd(subfolder, num_files):
    for number in range(num_files):
        (subfolder / f"00-{number:032x}-9.page").touch()


@pytest.mark.parametrize("family", CACHES)
def test_a_request_lists_a_bounded_number_of_files_and_still_hits(tmp_path, monkeypatch, family):
    monkeypatch.setattr(block_index, "MAX_LISTED_FILES", 10)
    prompt = list(range(150))
    cached_tokens(Simulation(64, family).use_disk(tmp_path), prompt)
    (subfolder,) = filter(os.path.isdir, tmp_path.glob("prompt-blocks/*"))
    crowd(subfolder, 300)
    simulation = Simulation(64, family).use_disk(tmp_path)
    simulation.step()  # the count at start-up reads all of the folder
    listed = []
    names_in = CacheFolder.names_in

    def counting_names_in(self, name):
        for file_name in names_in(self, name):
            listed.append(file_name)
            yield file_name

    monkeypatch.setattr(CacheFolder, "names_in", counting_names_in)
    assert cached_tokens(simulation, [*prompt[:149], 7, 7]) == 144
    assert 0 < len(listed) < 100


def test_a_crowded_subfolder_gives_every_whole_step_that_is_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(block_index, "MAX_LISTED_FILES", 0)
    random = Random(0)
    stored = [array("i", range(250))]

    def branch():
        start = random.choice(stored)[: random.randrange(250)]
        return start + array("i", random.choices(range(999), k=250 - len(start)))

    index = BlockIndex(CacheFolder(tmp_path, 100 * MIB), "", [FULL_ATTENTION])
    stored += [branch() for _ in range(5)]
    stored += [branch() for _ in range(30)]
    for tokens in stored:
        index.write(index.block_keys(tokens, "")[0], SavedBlock([], b""), ())
    for prompt in (branch() for _ in range(40)):
        shared = max(common_prefix(prompt, tokens) for tokens in stored)
        match = index.find(prompt, "", 1)
        assert (match.length if match else 0) == shared // 16 * 16


def test_hints_count_against_the_limit_and_damaged_ones_are_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr(block_index, "MAX_LISTED_FILES", 0)
    prompt = list(range(150))
    for damage in (b"", b"\xff\0", b"../lock"):
        assert cached_tokens(Simulation(64).use_disk(tmp_path), [*prompt, len(damage)]) == 0
        for hint in tmp_path.glob("prompt-blocks/*.hint"):
            hint.write_bytes(damage)
    CacheFolder(tmp_path, 1).recount()
    assert os.listdir(tmp_path / "prompt-blocks") == ["lock"]


def test_shrinking_holds_no_list_of_names(tmp_path):
    cache_folder = CacheFolder(tmp_path, 1000 * size_on_disk(0))
    subfolder = cache_folder.root / f"{0:032x}"
    subfolder.mkdir()
    crowd(subfolder, 2000)
    tracemalloc.start()
    try:
        cache_folder.recount()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 200 * KIB
    assert len(os.listdir(subfolder)) == 1000
