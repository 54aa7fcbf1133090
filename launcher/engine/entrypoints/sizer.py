"""A child that is asked about a model, and reports the model's shapes."""

from launcher.engine.sizing.measure import size_model
from launcher.ipc.parent import Parent


def main(parent: Parent) -> None:
    parent.send(size_model(**parent.receive()))
