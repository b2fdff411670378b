"""Training on several devices, with CPU processes as the devices."""

import multiprocessing
import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wcnn
from wcnn.training.distributed import launcher
from wcnn.training.distributed.environment import get_launch_variables

# It has no `__main__` guard, and prints the epochs of the preliminary stage.
SCRIPT = """
import signal
import wcnn
from wcnn.training import PreliminaryModule

def report_epoch(module):
    print(module.current_epoch)
    if module.current_epoch == 1:
        signal.raise_signal(signal.SIGTERM)

print("started")
PreliminaryModule.on_train_epoch_start = report_epoch
for _ in range(2):
    try:
        wcnn.train("plant", {data!r}, {settings!r} | {{"trainer.devices": 2}})
    except SystemExit as error:
        print(error.code)
"""


def test_one_program_trains_on_two_devices_twice(history, plant, model, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")  # as under `sbatch -n 2` without srun
    original_environment = dict(os.environ)
    first, second = (
        wcnn.train("plant", history, plant.settings | {"trainer.devices": 2, "seed": seed}) for seed in (0, 1)
    )
    assert dict(os.environ) == original_environment
    assert min(first.summary["test"]["mean_window_fdr"], second.summary["test"]["mean_window_fdr"]) > 95
    assert (
        first.summary["costs"]["preliminary"]["windows"] == model.summary["costs"]["preliminary"]["windows"]
    )
    assert first.detector.parameters.thresholds == pytest.approx(model.detector.parameters.thresholds)
    assert sorted(path.name for path in Path("lightning_logs/plant").iterdir()) == ["version_0", "version_1"]
    events = EventAccumulator("lightning_logs/plant/version_0").Reload()
    assert len(events.Scalars("validation_comparator/far")) == 1
    assert [event.step for event in events.Scalars("preliminary/val_fdr")] == [24, 49, 74]


def test_two_nodes_share_directory_and_only_first_saves(cli, history, plant, monkeypatch):
    monkeypatch.setattr(launcher, "_has_used_external_processes", False)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(find_free_network_port()))
    arguments = ["train", "--data", history, *plant.options, "--set=trainer.nodes=2"]
    environment = os.environ | {"NODE_RANK": "1"}
    with subprocess.Popen(
        [sys.executable, "-m", "wcnn", *arguments], env=environment, stdout=subprocess.PIPE
    ) as second_node:
        try:
            result = cli(*arguments)
            assert result.code == 0, result.err
            assert (second_node.communicate(timeout=120)[0], second_node.returncode) == (b"", 0)
        finally:
            second_node.kill()
    assert [path.name for path in Path("models").iterdir()] == ["plant"]
    assert wcnn.load("models/plant").summary["test"]["mean_window_fdr"] > 95
    assert "ended with its first training" in cli(*arguments).err


def test_workers_do_not_rerun_script_and_sigterm_is_resumable(history, plant):
    Path("script.py").write_text(SCRIPT.format(data=str(history), settings=plant.settings))
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=300)
    assert result.stdout.split() == ["started", "0", "1", "143", "2"], result.stderr
    assert result.returncode == 0


def test_unimportable_network_raises_before_rendezvous():
    config = wcnn.load_config("plant", {"trainer.devices": 2, "model.preliminary.network": "__main__.Net"})
    children = set(multiprocessing.active_children())
    process_group = launcher.open_process_group(int, config, get_launch_variables(config.trainer))
    with pytest.raises(wcnn.WcnnError, match="Move it into a module"), process_group:
        pytest.fail("The block must not run.")
    assert set(multiprocessing.active_children()) <= children


def test_unpicklable_function_raises_before_rendezvous():
    config = wcnn.load_config("plant", {"trainer.devices": 2})
    function = partial(print, threading.Lock())
    process_group = launcher.open_process_group(function, config, get_launch_variables(config.trainer))
    with pytest.raises(TypeError, match="pickle"), process_group:
        pytest.fail("The block must not run.")
