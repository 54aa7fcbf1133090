"""Opening MLX's group: the interface that NCCL uses, and each transport's time-out."""

import signal
import socket
from types import SimpleNamespace

import psutil
import pytest

from launcher.engine.distributed import process_group
from launcher.settings.schema import ClusterSettings


def cluster_of(transport, rank=0, hosts=("192.0.2.1", "192.0.2.2")):
    return ClusterSettings(nodes=[f"{host}:7100" for host in hosts], transport=transport, rank=rank)


@pytest.fixture(autouse=True)
def interfaces(monkeypatch):
    addresses = {"lo": "127.0.0.1", "wlan0": "198.51.100.7", "enp1": "192.0.2.2"}
    table = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address)]
        for name, address in addresses.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: table)
    monkeypatch.setattr(process_group, "os", SimpleNamespace(environ={}))


def test_nccl_takes_the_interface_of_this_nodes_address_unless_the_user_chose(tmp_path):
    cluster = cluster_of("nccl", rank=1)
    assert process_group.link_variables(cluster, 1, tmp_path)["NCCL_SOCKET_IFNAME"] == "=enp1"
    local = cluster_of("nccl", rank=1, hosts=("127.0.0.1", "127.0.0.2"))
    assert process_group.link_variables(local, 1, tmp_path)["NCCL_SOCKET_IFNAME"] == "=lo"
    process_group.os.environ["NCCL_SOCKET_IFNAME"] = "ib"
    assert "NCCL_SOCKET_IFNAME" not in process_group.link_variables(cluster, 1, tmp_path)


@pytest.mark.parametrize(("transport", "seconds"), [("ring", 25), ("nccl", 120)])
def test_the_time_out_suits_the_transport_and_is_named(monkeypatch, transport, seconds):
    alarms = []
    monkeypatch.setattr(signal, "alarm", alarms.append)
    monkeypatch.setattr(process_group.mx.distributed, "init", lambda **options: None)
    process_group.open_group(cluster_of(transport), 1)
    assert alarms == [seconds, 0]
    assert f"{transport} links, with a time-out of {seconds} s" in process_group.opening_notice(
        cluster_of(transport)
    )
