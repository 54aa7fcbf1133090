"""Serves the Plan that a parent process pickles to stdin, for as long as that parent lives."""

import logging
import pickle
import sys

from launcher.engine.children.spawn import end_with_stdin
from launcher.errors import LaunchError
from server.run import serve

if __name__ == "__main__":
    plan = pickle.load(sys.stdin.buffer)
    end_with_stdin()
    logging.basicConfig(format="%(message)s")
    try:
        serve(plan)
    except LaunchError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
