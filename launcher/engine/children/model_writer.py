"""A child that is sent a folder and a dtype, and writes tiny random models there."""

import mlx.core as mx

from launcher.engine.children.parent import Parent
from launcher.engine.verification.models import write_models


def main(parent: Parent) -> None:
    mx.set_default_device(mx.cpu)
    parent.send(write_models(*parent.receive()))
