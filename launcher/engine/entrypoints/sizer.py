"""A child process that receives the arguments of `size_model`, and replies with `ModelSpec`s."""

from launcher.engine.model.light_import import import_models_only
from launcher.ipc.parent import Parent


def main(parent: Parent) -> None:
    import_models_only()
    from launcher.engine.sizing.measure import size_model

    parent.send(size_model(**parent.receive()))
