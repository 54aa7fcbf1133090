"""Connect the ranks of a cluster, before any tensor is exchanged.

Every other rank connects to rank 0, and each side proves that it has the cluster's key. Only then
do the two compare their config fingerprints, and only when all ranks agree is MLX's group opened.
"""

import hmac
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from launcher.engine.distributed import wire
from launcher.engine.distributed.addresses import resolve
from launcher.engine.distributed.config_fingerprint import differences
from launcher.engine.distributed.control_channel import ControlChannel
from launcher.errors import LaunchError, Problem, SettingsError
from launcher.settings.node_list import host_and_port
from launcher.settings.schema import ClusterSettings

_RETRY_SECONDS = 0.25
_MAX_HANDSHAKES = 16  # at once; a rank that is turned away retries
_SAME_KEY = "Set the same LAUNCH_CLUSTER__KEY on every node."


@dataclass(frozen=True)
class Rendezvous:
    """One rank's side of the rendezvous."""

    cluster: ClusterSettings
    fingerprint: Mapping[str, str]  # from `config_fingerprint`
    on_wait: Callable[[str], None]  # called repeatedly, with what this rank is waiting for
    on_lost: Callable[[str], None]  # called from a thread if a rank is lost, even after `connect`

    def connect(self) -> tuple[list[ControlChannel], int]:
        """Wait for all ranks. Return the channels in rank order, and rank 0's port for tensors."""
        return self._join() if self.cluster.rank else self._accept_ranks()

    def _accept_ranks(self) -> tuple[list[ControlChannel], int]:
        """On rank 0: accept connections until every other rank has passed the handshake."""
        ranks = range(1, len(self.cluster.nodes))
        joined: dict[int, ControlChannel] = {}
        faults: dict[int, str] = {}  # by rank, why its last attempt was refused
        handshake_slots = threading.BoundedSemaphore(_MAX_HANDSHAKES)

        def admit(channel: ControlChannel) -> None:
            with suppress(OSError, ValueError):
                rank, fault = self._handshake_as_host(channel)
                faults[rank if rank in ranks else 0] = fault  # unknown ranks share one entry
                if rank in ranks and not fault and joined.setdefault(rank, channel) is channel:
                    self._watch(rank, channel)
            if channel not in list(joined.values()):
                channel.socket.close()
            handshake_slots.release()

        with self._bind() as listener:
            listener.settimeout(_RETRY_SECONDS)
            while missing := [rank for rank in ranks if rank not in joined]:
                names = (self.cluster.name(rank) + faults.get(rank, "") for rank in missing)
                self.on_wait(f"Waiting for {' and for '.join(names)}.")
                with suppress(OSError):
                    channel = ControlChannel(listener.accept()[0])
                    if handshake_slots.acquire(blocking=False):
                        threading.Thread(target=admit, args=[channel], daemon=True).start()
                    else:
                        channel.socket.close()
        with self._bind(self.cluster.link_port) as probe:
            port = probe.getsockname()[1]
        for channel in joined.values():
            channel.send(wire.Open(port))
        return [joined[rank] for rank in ranks], port

    def _handshake_as_host(self, channel: ControlChannel) -> tuple[int, str]:
        """Return the connecting peer's rank, and why it may not join ("" if it may)."""
        nonce = secrets.token_hex(32)
        channel.send(wire.Challenge(nonce))
        claim = channel.expect(wire.Claim)
        if not hmac.compare_digest(claim.proof, self._proof(claim.rank, nonce, claim.nonce)):
            channel.send(wire.Answer(None))
            return claim.rank, ", which called with another key"
        channel.send(wire.Answer(self._proof("host", nonce, claim.nonce)))
        theirs = channel.expect(wire.Terms).values
        channel.send(wire.Terms(dict(self.fingerprint)))
        fault = differences(theirs, self.fingerprint, 0)
        return claim.rank, fault and f", which differs: {fault}"

    def _join(self) -> tuple[list[ControlChannel], int]:
        """On a rank above 0: connect to rank 0, and wait until it says that all have joined."""
        self._bind().close()  # check that the address is this machine's, and that its port is free
        while not (channel := self._try_connect()):
            self.on_wait(f"Waiting for {self.cluster.name(0)}.")
            time.sleep(_RETRY_SECONDS)
        self._watch(0, channel)
        while not isinstance(message := channel.receive(_RETRY_SECONDS), wire.Open):
            self.on_wait("Joined rank 0. Waiting for the other ranks.")
        return [channel], message.port

    def _try_connect(self) -> ControlChannel | None:
        """Try once to connect to rank 0. Return None if the attempt should be repeated."""
        address = host_and_port(self.cluster.nodes[0]["address"])
        connection = socket.socket()
        try:
            connection.settimeout(2)
            connection.connect(address)
            channel = ControlChannel(connection)
            self._handshake_as_guest(channel)
        except (OSError, ValueError):
            connection.close()
            return None
        except SettingsError:
            connection.close()
            raise
        return channel

    def _handshake_as_guest(self, channel: ControlChannel) -> None:
        """Raise a SettingsError if rank 0 has another key or another fingerprint."""
        rank = self.cluster.rank or 0
        host_name = self.cluster.name(0)
        host_nonce = channel.expect(wire.Challenge).nonce
        nonce = secrets.token_hex(32)
        channel.send(wire.Claim(rank, nonce, self._proof(rank, host_nonce, nonce)))
        proof = channel.expect(wire.Answer).proof
        if not hmac.compare_digest(proof or "", self._proof("host", host_nonce, nonce)):
            message = f"{host_name} has another. {_SAME_KEY}"
            raise SettingsError(Problem("", "cluster.key", message))
        channel.send(wire.Terms(dict(self.fingerprint)))
        theirs = channel.expect(wire.Terms).values
        if fault := differences(theirs, self.fingerprint, rank):
            message = f"{host_name} differs: {fault}. Make them the same, and start again."
            raise SettingsError(Problem("", "cluster", message))

    def _proof(self, speaker: int | str, *nonces: str) -> str:
        """Return an HMAC of the speaker and both sides' nonces, so that it cannot be replayed."""
        key = (self.cluster.key or "").encode(errors="surrogateescape")
        return hmac.new(key, " ".join([str(speaker), *nonces]).encode(), "sha256").hexdigest()

    def _watch(self, rank: int, channel: ControlChannel) -> None:
        name = self.cluster.name(rank).capitalize()
        channel.watch(self.cluster.timeout, lambda cause: self.on_lost(f"{name} {cause}"))

    def _bind(self, other_port: int | None = None) -> socket.socket:
        """Listen on this rank's address, at its own port unless `other_port` is given."""
        rank = self.cluster.rank or 0
        host, port = resolve(self.cluster, rank)
        port = port if other_port is None else other_port
        try:
            return socket.create_server((host, port))
        except OSError as error:
            cause = str(error.strerror).partition(" (")[0]
            raise LaunchError(
                f"Rank {rank} cannot listen on {host}:{port}: {cause}. Check that --rank names "
                "this machine in cluster.nodes, and that nothing else uses the port."
            ) from None
