"""Eight devices, and two hosts over loopback, give what one device gives."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import toys

from fbua_jax import InputError
from fbua_jax.core.devices import bind_address

TESTS = Path(__file__).parent


def run_all(devices, *commands):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    running = [
        subprocess.Popen([sys.executable, *map(str, command)], env=environment, cwd=TESTS)
        for command in commands
    ]
    try:
        assert [process.wait(400) for process in running] == [0] * len(commands)
    finally:
        for process in running:
            process.kill()


def loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    file = tmp_path_factory.mktemp("devices") / "one.npz"
    run_all(1, ["device_worker.py", file])
    return dict(np.load(file))


def assert_same_for_a_share_of_the_work(file, alone, devices):
    found = dict(np.load(file))
    assert (found.pop("work") < 1.5 * alone["work"] / devices).all()
    assert len(found) >= len(alone) - 2
    for name, value in found.items():
        np.testing.assert_allclose(value, alone[name], rtol=1e-4, atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    ("coordinator", "resolved", "expected"),
    [
        ("node0:7000", "127.0.1.1", "[::]:7000"),
        ("node0:7000", "192.0.2.7", "node0:7000"),
        ("localhost:7000", "127.0.0.1", "localhost:7000"),
        ("127.0.1.1:7000", "127.0.1.1", "127.0.1.1:7000"),
        ("[::1]:7000", "::1", "[::1]:7000"),
    ],
)
def test_the_first_host_listens_where_the_others_can_reach_it(coordinator, resolved, expected):
    assert bind_address(coordinator, lambda host: [resolved]) == expected


def test_a_coordinator_needs_a_port():
    with pytest.raises(InputError, match="HOST:PORT"):
        bind_address("localhost")


def test_eight_devices(alone, tmp_path):
    run_all(8, ["device_worker.py", tmp_path / "eight.npz"])
    assert_same_for_a_share_of_the_work(tmp_path / "eight.npz", alone, 8)


def test_two_hosts_of_two_devices(alone, tmp_path):
    address, files = loopback(), [tmp_path / "0.npz", tmp_path / "1.npz"]
    run_all(2, *[["device_worker.py", file, address, i] for i, file in enumerate(files)])
    for file in files:
        assert_same_for_a_share_of_the_work(file, alone, 4)


def test_the_study_on_two_hosts_gives_the_results_of_one(
    fbua, chips_folder, other_folder, tmp_path
):
    study = [
        *["transfer", "--mstar", chips_folder, "--substitute-data", other_folder, "--crop", 16],
        *["--victims", "toys:Flat", "--substitutes", "toys:Flat", "--attack", "df_uap"],
        *["--study", "transfer", "features", "--seeds", 0, "--steps", 3, "--out"],
    ]
    hosts = ["--coordinator", loopback(), "--processes", 2, "--process"]
    run_all(1, *[["-m", "fbua_jax", *study, tmp_path / "two", *hosts, i] for i in range(2)])
    assert fbua(*study, tmp_path / "one")[0] == 0
    assert toys.results(tmp_path / "two") == toys.results(tmp_path / "one")
