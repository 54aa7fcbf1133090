"""The rendezvous, with each rank in a thread."""

import json
import shutil
import socket
import threading
import time
from concurrent.futures import Future
from queue import SimpleQueue

import mlx.core as mx
import pytest

from launcher.checkpoint import fingerprint
from launcher.engine.distributed import wire
from launcher.engine.distributed.control_channel import ControlChannel
from launcher.engine.distributed.process_group import link_variables
from launcher.engine.distributed.rendezvous import Rendezvous
from launcher.errors import LaunchError, SettingsError
from launcher.settings.node_list import host_and_port
from launcher.settings.schema import ClusterSettings
from tests.support.cluster import free_addresses
from tests.support.commands import eventually

FINGERPRINT = {"mlx": "0.32.5", "weights": "checksum 1"}


class Rank:
    """One side of a rendezvous, running in a thread. `met` receives its result."""

    def __init__(self, addresses, rank, key="secret", values=FINGERPRINT, **settings):
        self.waits_for = ""
        self.lost = SimpleQueue()
        self.met = Future()
        self.stopped = False
        cluster = ClusterSettings(nodes=addresses, rank=rank, key=key, **settings)
        rendezvous = Rendezvous(cluster, values, self._wait, self.lost.put)
        threading.Thread(target=self._connect, args=[rendezvous], daemon=True).start()

    def _wait(self, reason):
        self.waits_for = reason
        if self.stopped:
            raise LaunchError("the test is over")

    def _connect(self, rendezvous):
        try:
            self.met.set_result(rendezvous.connect())
        except LaunchError as error:
            self.met.set_exception(error)


@pytest.fixture
def rank():
    """`rank(number)` starts that rank of a cluster of two, or of `among` ranks."""
    addresses = free_addresses(3)
    started = []

    def start(number, among=2, **options):
        started.append(Rank(addresses[:among], number, **options))
        return started[-1]

    start.addresses = addresses
    yield start
    for member in started:
        member.stopped = True


def test_ranks_meet_in_any_order_and_the_missing_one_is_named(rank):
    port = host_and_port(*free_addresses(1))[1]
    last = rank(2, 3)
    first = rank(0, 3, link_port=port)
    eventually(lambda: first.waits_for == f"Waiting for rank 1 ({rank.addresses[1]}).")
    assert not last.met.done()
    met = [member.met.result(30) for member in (first, rank(1, 3), last)]
    assert [len(channels) for channels, _ in met] == [2, 1, 1]
    assert [link_port for _, link_port in met] == [port] * 3
    met[0][0][1].send(wire.Measure())
    assert met[2][0][0].receive(30) == wire.Measure()


@pytest.mark.parametrize(
    ("changes", "at_the_caller", "at_rank_0"),
    [
        ({"key": "guess"}, "Set the same LAUNCH_CLUSTER__KEY", "called with another key"),
        ({"key": None}, "Set the same LAUNCH_CLUSTER__KEY", "called with another key"),
        (
            {"values": FINGERPRINT | {"mlx": "0.32.0"}},
            r"rank 0 \(.*\) differs: mlx is 0.32.5 there and 0.32.0 on rank 1",
            "differs: mlx is 0.32.0 there and 0.32.5 on rank 0",
        ),
    ],
)
def test_a_rank_that_differs_is_named_and_rank_0_waits_on(rank, changes, at_the_caller, at_rank_0):
    first = rank(0)
    with pytest.raises(SettingsError, match=at_the_caller):
        rank(1, **changes).met.result(30)
    eventually(lambda: at_rank_0 in first.waits_for)
    assert rank(1).met.result(30) and first.met.result(30)


def test_a_stranger_learns_nothing_and_stops_nobody(rank):
    first = rank(0)
    address = host_and_port(rank.addresses[0])
    eventually(lambda: first.waits_for)
    silent = socket.create_connection(address)
    for data in (b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\x06Beat {", b"\0\0\0\x04\x80\x04N."):
        with socket.create_connection(address) as connection:
            channel = ControlChannel(connection)
            channel.expect(wire.Challenge)
            connection.sendall(data)
            with pytest.raises(ConnectionError):
                channel.expect(wire.Answer)
    assert rank(1).met.result(30) and first.met.result(30)
    silent.close()


def test_a_rank_tells_nothing_to_a_host_without_the_key(rank):
    with socket.create_server(host_and_port(rank.addresses[0])) as listener:
        caller = rank(1)
        channel = ControlChannel(listener.accept()[0])
        channel.send(wire.Challenge("0" * 64))
        channel.send(wire.Answer(channel.expect(wire.Claim).proof))  # its own proof, given back
        with pytest.raises(SettingsError, match="has another"):
            caller.met.result(30)
        with pytest.raises(ConnectionError):
            channel.expect(wire.Terms)


def test_a_port_that_is_taken(rank):
    with (
        socket.create_server(host_and_port(rank.addresses[1])),
        pytest.raises(LaunchError, match=r"Rank 1 cannot listen on 127.*already in use"),
    ):
        rank(1).met.result(30)


def test_mlx_is_given_ipv4_addresses_for_names(tmp_path):
    cluster = ClusterSettings(nodes=["localhost:7100", "localhost:7102"], rank=1)
    file = tmp_path / "nodes"
    link_variables(cluster, 7101, file)
    assert json.loads(file.read_text()) == [["127.0.0.1:7101"], ["127.0.0.1:7102"]]


def test_a_machine_that_takes_its_own_name_for_loopback_says_so(monkeypatch):
    monkeypatch.setattr(socket, "gethostbyname", lambda name: "127.0.1.1")  # as Debian does
    with pytest.raises(LaunchError, match=r"rank 0 \(left:7100\) is 127.0.1.1, which the other"):
        Rank(["left:7100", "right:7100"], 0).met.result(5)


def test_heartbeats_keep_an_idle_rank_and_silence_loses_it(rank):
    first = rank(0, timeout=1)
    second = rank(1, timeout=1)
    (channel,), _ = second.met.result(30)
    time.sleep(1.5)
    assert first.lost.empty()
    channel.send = lambda message: 0
    assert first.lost.get(timeout=30) == (
        f"Rank 1 ({rank.addresses[1]}) has been silent for 1 s (cluster.timeout)."
    )


def test_a_copy_of_a_model_is_the_same_and_one_changed_tensor_is_not(tiny, tmp_path):
    copy = shutil.copytree(tiny(), tmp_path / "copy")
    original = fingerprint(str(tiny()), tiny())
    assert fingerprint(str(copy), copy) == original
    weights = mx.load(str(tiny() / "model.safetensors"))
    weights["model.layers.1.mlp.up_proj.weight"] *= 1.01
    mx.save_safetensors(str(copy / "model.safetensors"), weights)
    assert fingerprint(str(copy), copy) != original
