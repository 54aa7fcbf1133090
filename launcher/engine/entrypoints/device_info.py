"""A child that reports what MLX says about its default device."""

import mlx.core as mx

from launcher.ipc.parent import Parent


def main(parent: Parent) -> None:
    parent.receive()
    parent.send(dict(mx.device_info()))
