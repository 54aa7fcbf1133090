"""The rendezvous. Every other rank calls rank 0, and each side proves that it has the key.

Only then do they compare their terms, and only when all agree does a link for tensors open.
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
_MAX_GREETINGS = 16  # at once; a rank that is turned away calls again
_SAME_KEY = "Set the same LAUNCH_CLUSTER__KEY on every node."


@dataclass(frozen=True)
class Rendezvous:
    cluster: ClusterSettings
    terms: Mapping[str, str]
    on_wait: Callable[[str], None]  # called again and again, with what it waits for
    on_lost: Callable[[str], None]  # from another thread, at any time from now on

    def hold(self) -> tuple[list[ControlChannel], int]:
        """This rank's channels, in the order of their ranks, and rank 0's port for tensors."""
        return self._join() if self.cluster.rank else self._gather()

    def _gather(self) -> tuple[list[ControlChannel], int]:
        ranks, joined = range(1, len(self.cluster.nodes)), dict[int, ControlChannel]()
        faults, places = dict[int, str](), threading.BoundedSemaphore(_MAX_GREETINGS)

        def admit(channel: ControlChannel) -> None:
            with suppress(OSError, ValueError):
                rank, fault = self._greet(channel)
                faults[rank if rank in ranks else 0] = fault
                if rank in ranks and not fault and joined.setdefault(rank, channel) is channel:
                    self._watch(rank, channel)
            if channel not in list(joined.values()):
                channel.socket.close()
            places.release()

        with self._bind() as listener:
            listener.settimeout(_RETRY_SECONDS)
            while missing := [rank for rank in ranks if rank not in joined]:
                names = (self.cluster.name(rank) + faults.get(rank, "") for rank in missing)
                self.on_wait(f"Waiting for {' and for '.join(names)}.")
                with suppress(OSError):
                    channel = ControlChannel(listener.accept()[0])
                    if places.acquire(blocking=False):
                        threading.Thread(target=admit, args=[channel], daemon=True).start()
                    else:
                        channel.socket.close()
        with self._bind(self.cluster.link_port) as probe:
            port = probe.getsockname()[1]
        for channel in joined.values():
            channel.send(wire.Open(port))
        return [joined[rank] for rank in ranks], port

    def _greet(self, channel: ControlChannel) -> tuple[int, str]:
        """The caller's rank, and why it may not join."""
        channel.send(wire.Challenge(nonce := secrets.token_hex(32)))
        claim = channel.expect(wire.Claim)
        if not hmac.compare_digest(claim.proof, self._proof(claim.rank, nonce, claim.nonce)):
            channel.send(wire.Answer(None))
            return claim.rank, ", which called with another key"
        channel.send(wire.Answer(self._proof("host", nonce, claim.nonce)))
        theirs = channel.expect(wire.Terms).values
        channel.send(wire.Terms(dict(self.terms)))
        fault = differences(theirs, self.terms, 0)
        return claim.rank, fault and f", which differs: {fault}"

    def _join(self) -> tuple[list[ControlChannel], int]:
        self._bind().close()  # the address is this machine's, and its port is free for the link
        while not (channel := self._call()):
            self.on_wait(f"Waiting for {self.cluster.name(0)}.")
            time.sleep(_RETRY_SECONDS)
        self._watch(0, channel)
        while not isinstance(message := channel.receive(_RETRY_SECONDS), wire.Open):
            self.on_wait("Joined rank 0. Waiting for the other ranks.")
        return [channel], message.port

    def _call(self) -> ControlChannel | None:
        address = host_and_port(self.cluster.nodes[0]["address"])
        connection = socket.socket()
        try:
            connection.settimeout(2)
            connection.connect(address)
            self._introduce(channel := ControlChannel(connection))
        except (OSError, ValueError):
            connection.close()
            return None
        except SettingsError:
            connection.close()
            raise
        return channel

    def _introduce(self, channel: ControlChannel) -> None:
        rank, first = self.cluster.rank or 0, self.cluster.name(0)
        nonces = channel.expect(wire.Challenge).nonce, secrets.token_hex(32)
        channel.send(wire.Claim(rank, nonces[1], self._proof(rank, *nonces)))
        proof = channel.expect(wire.Answer).proof
        if not hmac.compare_digest(proof or "", self._proof("host", *nonces)):
            raise SettingsError(Problem("", "cluster.key", f"{first} has another. {_SAME_KEY}"))
        channel.send(wire.Terms(dict(self.terms)))
        if fault := differences(channel.expect(wire.Terms).values, self.terms, rank):
            message = f"{first} differs: {fault}. Make them the same, and start again."
            raise SettingsError(Problem("", "cluster", message))

    def _proof(self, speaker: int | str, *nonces: str) -> str:
        """It names who speaks and both sides' nonces, so it is good for nothing else."""
        key = (self.cluster.key or "").encode(errors="surrogateescape")
        return hmac.new(key, " ".join([str(speaker), *nonces]).encode(), "sha256").hexdigest()

    def _watch(self, rank: int, channel: ControlChannel) -> None:
        name = self.cluster.name(rank).capitalize()
        channel.watch(self.cluster.timeout, lambda fate: self.on_lost(f"{name} {fate}"))

    def _bind(self, other_port: int | None = None) -> socket.socket:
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
