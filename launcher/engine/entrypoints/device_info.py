"""A child process that replies with `mx.device_info()` for MLX's default device."""

import mlx.core as mx

from launcher.ipc.parent import Parent


def main(parent: Parent) -> None:
    parent.receive()
    parent.send(dict(mx.device_info()))
