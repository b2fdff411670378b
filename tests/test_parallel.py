"""Jobs in forked processes."""

import multiprocessing
import os
import signal
import sys
import time
from functools import partial

import pytest
import torch

from wcnn import WcnnError, parallel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")


@pytest.fixture(autouse=True)
def use_two_cores(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    children = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= children


def raise_error(error):
    raise error


@pytest.mark.parametrize("item_count", [0, 1, 2, 7])
def test_map_keeps_the_order(item_count):
    assert parallel.map_in_parallel(lambda item: item**2, range(item_count)) == [
        item**2 for item in range(item_count)
    ]


def test_jobs_run_at_once_and_return_in_order():
    barrier = multiprocessing.get_context("fork").Barrier(2, timeout=60)
    results = parallel.run_jobs([lambda index=index: (barrier.wait(), index) for index in range(4)])
    assert [index for _, index in results] == [0, 1, 2, 3]


def test_worker_computes_with_torch_after_the_parent_used_its_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        values = torch.ones(10**6).exp()
        with parallel.start_job(values.log) as get_result:
            torch.testing.assert_close(get_result(), torch.ones(10**6))
    finally:
        torch.set_num_threads(thread_count)


def test_nested_and_single_core_jobs_run_in_the_caller(monkeypatch):
    for process_ids in parallel.run_jobs([lambda: {os.getpid(), *parallel.run_jobs([os.getpid] * 2)}] * 2):
        assert len(process_ids - {os.getpid()}) == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with parallel.start_job(os.getpid) as get_result:
        assert get_result() == os.getpid()


@pytest.mark.parametrize("error", [WcnnError("bad input"), KeyError("bug"), SystemExit(143)], ids=repr)
def test_error_is_raised_and_ends_the_other_jobs(error):
    with pytest.raises(type(error)) as raised:
        parallel.run_jobs([partial(time.sleep, 3600), partial(raise_error, error)])
    assert raised.value.args == error.args


def test_killed_worker_is_reported():
    with pytest.raises(WcnnError, match="ended with code -9"):
        parallel.run_jobs([os.getpid, partial(signal.raise_signal, signal.SIGKILL)])
