"""Clusters of `launch` processes in which a rank dies, freezes, differs or comes back."""

import json
import signal
import time

import psutil
import pytest

from launcher.engine.protocol.request import Request
from tests.support.cluster import clustered, engines, write_cluster
from tests.support.commands import eventually

pytestmark = pytest.mark.e2e


LONG = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
KEY = {"LAUNCH_CLUSTER__KEY": "a secret"}


def completion(cluster):
    return cluster[0].post(prompt="hello", max_tokens=8, temperature=0).json()["choices"][0]["text"]


def error_after(cluster, fault):
    """Call `fault` during a streaming request. Return its error, which must come within 30 s."""
    with cluster[0].stream(**LONG) as response:
        lines = filter(None, response.iter_lines())
        next(lines)
        fault()
        fault_time = time.monotonic()
        error = next(line for line in lines if '"error"' in line)
    assert time.monotonic() - fault_time < 30
    return json.loads(error.removeprefix("data: "))["error"]["message"]


def processes(server):
    return [server.engine, psutil.Process(server.process.pid)]


def test_a_rank_that_dies_or_freezes_is_named_and_the_cluster_comes_back(tiny, tmp_path):
    profile = write_cluster(tmp_path, tiny(num_hidden_layers=6), (1, 1, 1), cluster={"timeout": 8})
    with clustered(profile, 3, env=KEY) as cluster:
        expected = completion(cluster)

        assert error_after(cluster, lambda: cluster.kill(cluster[2])).startswith("Rank 2 (127.0")
        assert cluster.wait_for_health(r"Waiting for rank 2 \([\d.:]+\)\.")[0] == 503
        refused = cluster[0].post(prompt="a")
        assert refused.status_code == 503 and "rank 2" in refused.text
        cluster.start(2)
        cluster.wait_until_ready()
        assert completion(cluster) == expected

        frozen = processes(cluster[1])
        message = error_after(cluster, lambda: [process.suspend() for process in frozen])
        assert message.startswith("Rank 1 (127.0") and "silent for 8 s" in message
        assert cluster.wait_for_health("(?i)rank 1")[0] == 503
        for process in frozen:
            process.resume()
        cluster.wait_until_ready()
        assert completion(cluster) == expected

        cluster[1].process.send_signal(signal.SIGTERM)
        assert cluster[1].process.wait(30) == 0


def test_ranks_that_differ_are_named_and_the_others_outlive_rank_0(tiny, tmp_path):
    with clustered(write_cluster(tmp_path, tiny(), (1, 1))) as cluster:
        cluster.start(0)
        assert cluster.wait_for_health("Waiting for rank 1")[0] == 503
        mismatched = cluster.start(1, "--model", tiny(seed=1), "--kv-bits", 8)
        assert mismatched.process.wait(120) == 2
        assert (
            "weights is checksum" in mismatched.log
            and "kv.bits is None there and 8" in mismatched.log
        )
        cluster.wait_for_health(r"rank 1 \([\d.:]+\), which differs: weights")

        cluster.start(1)
        cluster.wait_until_ready()
        expected = completion(cluster)
        cluster.kill(cluster[0])
        eventually(lambda: "has ended" in cluster[1].log)
        cluster.start(0)
        cluster.wait_until_ready()
        assert completion(cluster) == expected


def test_a_rank_whose_parent_has_stopped_reading_hangs_nobody(tiny, tmp_path):
    profile = write_cluster(tmp_path, tiny(), (1, 1))
    no_lookup = {"model.lookup_tokens": 0}
    with engines(profile, no_lookup, child="tests.support.talkative_worker") as driver:
        assert len(driver.run([Request(0, (1, 2), 600)])[0]) == 600
