"""A child that serves the Plan that it is sent."""

from launcher.ipc.parent import Parent
from server.run import serve


def main(parent: Parent) -> None:
    serve(parent.receive())
