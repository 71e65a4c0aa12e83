"""Ranges agree on every replica, and match a run on one device."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


def launch(*jobs):
    script = str(Path(__file__).with_name("replicas.py"))
    processes = [
        subprocess.Popen([sys.executable, script, *job], stdout=subprocess.PIPE) for job in jobs
    ]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(jobs)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.fixture(scope="module")
def one_device():
    return launch(["one"])[0]


def assert_matches(one_device, results):
    ranges = np.concatenate([result["ranges"] for result in results], axis=1)
    assert ranges.shape[:2] == (2, 2)
    np.testing.assert_array_equal(ranges[:, 0], ranges[:, 1])
    np.testing.assert_allclose(ranges[:, :1], one_device["ranges"], rtol=1e-3)
    np.testing.assert_allclose(results[0]["scales"], one_device["scales"], rtol=1e-3)


@pytest.mark.slow
def test_data_parallel_on_two_devices(one_device):
    assert_matches(one_device, launch(["devices"]))


@pytest.mark.extras
def test_mirrored_strategy(one_device):
    assert_matches(one_device, launch(["mirrored"]))


@pytest.mark.extras
def test_data_parallel_on_two_processes(one_device):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    assert_matches(one_device, launch(["processes", port, "0"], ["processes", port, "1"]))
