"""Concurrent training jobs. The threads that a GPU gets are tested on the CPU."""

import logging
import os
import signal
import sys
import threading
import time
import warnings
from functools import partial

import pytest
import torch

import wcnn
from wcnn.training import Fitter, PlantDataModule, scheduler
from wcnn.training.cross_validation import train_networks
from wcnn.training.run_logger import RunLogger
from wcnn.training.trainer.thread_pool import ThreadPool, get_job_time, switch_thread

pytestmark = pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="needs fork")

CONFIG = wcnn.load_config(settings={"trainer.accelerator": "cpu"})
FAST_SETTINGS = {"model.preliminary.steps": 3, "model.preliminary.epochs": 2, "model.hard": []}


@pytest.fixture(autouse=True)
def _use_two_cores(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a worker process, so that the rounding is the same
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(params=["processes", "threads"])
def mode(request, monkeypatch):
    monkeypatch.setattr(scheduler, "uses_threads", lambda device: request.param == "threads")
    return request.param


@pytest.mark.parametrize(
    ("settings", "cores", "job_count", "requested", "expected"),
    [
        ({}, 2, 20, None, 2),
        ({}, 64, 20, None, scheduler.MAX_PROCESS_COUNT),
        ({}, 64, 3, None, 3),
        ({}, 64, 20, 12, 12),
        ({}, 1, 20, 4, 1),
        ({"model.preliminary.layers": "Conv(64)-FC(1024)"}, 2, 6, None, 2),
        ({"model.preliminary.layers": "Conv(64)-FC(1024)"}, 64, 6, None, 1),
        ({"trainer.callbacks": ["mine.Callback"]}, 2, 20, None, 1),
        ({"trainer.callbacks": ["mine.Callback"]}, 2, 20, 2, 2),
        ({"trainer.devices": 2}, 2, 20, None, 1),
    ],
)
def test_worker_count_on_cpu(monkeypatch, settings, cores, job_count, requested, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", str(cores))
    assert scheduler.count_workers([CONFIG.updated(settings)], job_count, requested) == expected


def test_only_small_networks_share_a_gpu_by_default(monkeypatch):
    monkeypatch.setattr(scheduler, "get_training_device", lambda settings: torch.device("cuda", 0))
    custom = CONFIG.updated({"model.secondary.network": "mine.Net"})
    assert scheduler.count_workers([CONFIG], 20) == scheduler.GPU_THREAD_COUNT
    assert scheduler.count_workers([CONFIG, custom], 20) == 1


def test_jobs_return_in_order_and_do_not_nest(mode):
    def describe_job(index):
        return index, (os.getpid(), threading.get_ident()), scheduler.count_workers([CONFIG], 9)

    results = scheduler.run_training_jobs([partial(describe_job, index) for index in range(3)], 2, CONFIG)
    indices, workers, nested_counts = zip(*results)
    assert (indices, nested_counts) == ((0, 1, 2), (1, 1, 1))
    assert (os.getpid(), threading.get_ident()) not in workers


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (lambda process_id: os.kill(process_id, signal.SIGTERM), SystemExit(143)),
        (lambda process_id: os.kill(process_id, signal.SIGINT), KeyboardInterrupt()),
        (lambda process_id: 1 / 0, ZeroDivisionError("division by zero")),
    ],
)
def test_signal_or_error_stops_all_jobs(mode, stop, expected):
    def run_forever():
        while True:
            time.sleep(0.01)
            switch_thread()

    def run_and_stop(process_id):
        time.sleep(0.2)
        stop(process_id)
        run_forever()

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(type(expected)) as raised:
        scheduler.run_training_jobs([run_forever, partial(run_and_stop, os.getpid())], 2, CONFIG)
    assert raised.value.args == expected.args
    assert signal.getsignal(signal.SIGTERM) == handler


def test_concurrent_folds_equal_sequential_ones(mode, plant, monkeypatch, tmp_path):
    def get_global_state():
        level = logging.getLogger("lightning.pytorch").level
        return torch.get_rng_state().tolist(), list(warnings.filters), level

    config = wcnn.load_config(settings=plant.settings | FAST_SETTINGS | {"split.cross_validate": True})
    dataset = wcnn.load_corpus(config.updated({"split.folds": 2}), plant.make_history(2), folds=True)
    data = PlantDataModule(dataset.config, dataset)

    def train_weights(fitter):
        cascade, _, folds = train_networks(fitter, data)
        return [network.state_dict() for network in (cascade, *(network for network, _ in folds))]

    with monkeypatch.context() as patch:
        patch.setattr("wcnn.training.cross_validation.count_workers", lambda *_: 1)
        expected = train_weights(Fitter())
    fitter = Fitter(RunLogger(tmp_path, "run", "version_0", config))
    state = get_global_state()
    torch.testing.assert_close(train_weights(fitter), expected, rtol=0, atol=0)
    assert get_global_state() == state
    assert fitter.costs["preliminary"]["epochs"] == 2
    assert b"preliminary/train_loss" in b"".join(path.read_bytes() for path in tmp_path.rglob("events.*"))


def test_job_time_excludes_the_other_threads(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def measure_job(batch_seconds):
        start_time = get_job_time()
        for _ in range(3):
            clock[0] += batch_seconds
            switch_thread()
        return get_job_time() - start_time

    jobs = [partial(measure_job, 1), partial(measure_job, 10)]
    assert ThreadPool(jobs, 2, torch.device("cpu")).run_jobs() == [3, 30]
