"""Temporary files stay off a file system that is memory."""

from types import SimpleNamespace

import pytest

from launcher.hardware import temporary_folder as module


@pytest.mark.parametrize(
    ("mounts", "expected", "warns"),
    [
        ([], "usual", False),
        ([("usual", "tmpfs")], "large", False),
        ([("", "tmpfs"), ("large", "ext4")], "large", False),
        ([("usual", "tmpfs"), ("usual", "ext4")], "usual", False),
        ([("", "tmpfs")], "usual", True),
    ],
)
def test_the_first_folder_on_a_disk_is_chosen(
    tmp_path, monkeypatch, caplog, mounts, expected, warns
):
    root = tmp_path.resolve()
    for name in ("usual", "large"):
        (root / name).mkdir()
    partitions = [SimpleNamespace(mountpoint=root / name, fstype=kind) for name, kind in mounts]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: partitions)
    monkeypatch.setattr(module, "gettempdir", lambda: str(root / "usual"))
    monkeypatch.setattr(module, "_LARGE_FILES_FOLDER", str(root / "large"))
    assert module.temporary_folder.__wrapped__() == str(root / expected)
    assert ("outside the budget" in caplog.text) == warns
