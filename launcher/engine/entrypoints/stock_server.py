"""A child process that runs `mlx_lm.server` unchanged, with the arguments that it receives."""

import sys

from mlx_lm import server

from launcher.ipc.parent import Parent


def main(parent: Parent) -> None:
    sys.argv[1:] = parent.receive()
    server.main()
