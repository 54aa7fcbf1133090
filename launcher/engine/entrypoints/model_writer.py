"""A child process that receives a folder and a dtype, and writes tiny random models there."""

import mlx.core as mx

from launcher.engine.verification.models import write_models
from launcher.ipc.parent import Parent


def main(parent: Parent) -> None:
    mx.set_default_device(mx.cpu)
    parent.send(write_models(*parent.receive()))
