import os
from dataclasses import replace
from pathlib import Path

import pytest


def list_thread_ids():
    return {int(path.name) for path in Path("/proc/self/task").iterdir()}


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.parametrize(("variable", "expected_count"), [("", 1), ("0", 1), ("3", 3)])
def test_large_network_threads_keep_cpu_affinity(model, monkeypatch, variable, expected_count):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    all_cpus = os.sched_getaffinity(0)
    allowed_cpus = {min(all_cpus)}
    initial_ids = list_thread_ids()
    os.sched_setaffinity(0, allowed_cpus)
    try:
        session = replace(model.classifier, parameter_count=10**7).session
    finally:
        os.sched_setaffinity(0, all_cpus)
    assert session.get_session_options().intra_op_num_threads == expected_count
    for thread_id in list_thread_ids() - initial_ids:
        assert os.sched_getaffinity(thread_id) == allowed_cpus
