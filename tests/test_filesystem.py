"""Atomic writes: their order of syncs and renames, and the staging paths of killed writers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import wcnn
from wcnn import filesystem


def write_and_block():
    """Stage the directory `model`, and commit it when stdin closes. The `writer` process runs this."""
    with filesystem.stage_output(Path("model")) as staging_path:
        staging_path.mkdir()
        (staging_path / "tensors").write_text("content")
        print("staged", flush=True)
        sys.stdin.read()


@pytest.fixture
def writer():
    """A process that is halfway through writing the directory `model`."""
    command = [sys.executable, "-P", __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "staged\n"
        yield process


@pytest.mark.parametrize("name", ["model", "other"])
def test_next_write_removes_staging_path_of_killed_writer(writer, name):
    writer.kill()
    writer.wait()
    assert list(Path().glob(".model.*.partial/tensors"))
    filesystem.write_atomically(Path(name), "content")
    assert list(Path().iterdir()) == [Path(name)]


def test_staging_path_of_running_writer_is_kept(writer):
    filesystem.remove_stale_staging_paths(Path("model"))
    writer.communicate()
    assert Path("model/tensors").read_text() == "content"
    assert list(Path().iterdir()) == [Path("model")]


def test_staging_path_without_lock_file_is_removed_only_for_same_target():
    for name in (".model.0123abcd.partial", ".other.0123abcd.partial"):
        Path(name).mkdir()
    filesystem.write_atomically(Path("model"), "content")
    assert sorted(path.name for path in Path().iterdir()) == [".other.0123abcd.partial", "model"]


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot sync a directory")
@pytest.mark.parametrize("kind", ["file", "model", "state", "alarms"])
def test_content_is_synced_before_rename_and_directory_after(monkeypatch, detector, plant, kind):
    target = Path("new/target")
    target_existed = {}  # at the first and later syncs of each inode

    def record_sync(descriptor):
        target_existed.setdefault(os.fstat(descriptor).st_ino, []).append(target.exists())

    monkeypatch.setattr(os, "fsync", record_sync)
    {
        "file": lambda: filesystem.write_atomically(target, "content"),
        "model": lambda: detector.save(target),
        "state": lambda: wcnn.Monitor(detector, target).update(plant.make_run().iloc[0]),
        "alarms": lambda: wcnn.Monitor(detector, alarms=target),
    }[kind]()
    for path in (Path(), target, *target.glob("*")):
        assert not target_existed[path.stat().st_ino][0]
    assert target_existed[target.parent.stat().st_ino][-1]


if __name__ == "__main__":
    write_and_block()
