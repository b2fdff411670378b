"""A journal stays usable whenever a worker is killed."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

import wcnn
from wcnn.training.tuning.study import open_storage

FIXTURE_BYTES = (Path(__file__).parents[2] / "fixtures" / "study-format-2.journal").read_bytes()
JOURNAL = Path("study.journal")

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


def load_study():
    if not JOURNAL.exists():
        JOURNAL.write_bytes(FIXTURE_BYTES)
    return optuna.load_study(study_name="study-format-2", storage=open_storage(str(JOURNAL)))


def test_lock_is_released_when_holder_is_killed():
    Path(f"{JOURNAL}.lock").symlink_to("nowhere/study.journal")  # as Optuna's own lock leaves it
    study = load_study()
    code = f"import filelock; lock = filelock.FileLock('{JOURNAL}.mutex'); lock.acquire(); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", "-c", code], **pipes) as holder:
        holder.stdout.readline()
        with mock.patch("time.sleep", side_effect=lambda _: holder.kill()) as wait:
            study.set_user_attr("note", 1)
    assert wait.called  # The write blocked until the holder was killed.
    assert load_study().user_attrs["note"] == 1


def test_journal_needs_no_symbolic_link(monkeypatch):
    monkeypatch.setattr(os, "symlink", mock.Mock(side_effect=OSError("A required privilege is not held")))
    load_study().set_user_attr("note", 1)
    assert load_study().user_attrs["note"] == 1


def test_journal_with_truncated_last_line_resumes_and_optuna_reads_it():
    complete_lines = FIXTURE_BYTES[: FIXTURE_BYTES.rindex(b"\n", 0, -1) + 1]
    for length in [*range(len(complete_lines) + 1, len(FIXTURE_BYTES), 23), len(FIXTURE_BYTES) - 1]:
        JOURNAL.write_bytes(FIXTURE_BYTES[:length])
        load_study().set_user_attr("note", length)
        added = JOURNAL.read_bytes().removeprefix(complete_lines)
        assert json.loads(added)["user_attr"] == {"note": length}
    optuna_storage = optuna.storages.JournalStorage(JournalFileBackend(str(JOURNAL)))
    assert optuna.load_study(study_name=None, storage=optuna_storage).user_attrs["note"] == length


def test_incomplete_line_from_other_worker_or_version_0_1_loses_no_trial():
    study = load_study()
    with JOURNAL.open("ab") as file:
        file.write(b'{"op_code":4,"wor')
    study.set_user_attr("note", 1)
    assert load_study().user_attrs["note"] == 1

    first_line = FIXTURE_BYTES.splitlines(keepends=True)[0]
    JOURNAL.write_bytes(FIXTURE_BYTES + b'{"op_code":4,"wor' + first_line + first_line)
    assert [trial.state.name for trial in load_study().trials] == ["COMPLETE", "COMPLETE"]


def test_corrupt_line_is_reported_and_file_is_unchanged():
    lines = FIXTURE_BYTES.splitlines(keepends=True)
    damaged = b"".join([*lines[:2], b"\xff\x00 garbage\n", *lines[3:]])
    JOURNAL.write_bytes(damaged)
    with pytest.raises(wcnn.WcnnError, match=r"Line 3 of .* is damaged"):
        load_study()
    assert JOURNAL.read_bytes() == damaged
