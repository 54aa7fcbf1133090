"""An engine process that tells its parent that it is alive at every chance."""

from launcher.engine.distributed import rank
from launcher.engine.entrypoints import worker

rank.POLL_SECONDS = 0
main = worker.main
