"""An engine process that sends its parent a heartbeat at every opportunity."""

from launcher.engine.distributed import rank
from launcher.engine.entrypoints import worker

rank.POLL_SECONDS = 0
main = worker.main
