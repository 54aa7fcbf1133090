"""An engine process whose CUDA kernels run in the emulator."""

from launcher.engine.entrypoints import worker
from tests.support import cuda_emulator


def main(parent):
    cuda_emulator.install(setattr)
    worker.main(parent)
