"""A child process that receives the arguments of `size_model`, and replies with `ModelSpec`s."""

from launcher.engine.sizing.measure import size_model
from launcher.ipc.parent import Parent


def main(parent: Parent) -> None:
    parent.send(size_model(**parent.receive()))
