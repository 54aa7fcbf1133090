"""An engine process that tells its parent that it is alive at every chance."""

from launcher.engine.children import worker
from launcher.engine.distributed import rank

rank.POLL_SECONDS = 0
main = worker.main
