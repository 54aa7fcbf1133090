"""A child process that receives a plan's config, two folders and bits, and quantizes the model."""

import os

from launcher.engine.core.process_setup import prepare_process
from launcher.engine.model.page_cache import competes_with_gpu
from launcher.errors import LaunchError
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import make_gauge
from launcher.ipc.parent import Parent


def main(parent: Parent) -> None:
    """Convert the model for `launch pull --bits`, in what the budget leaves beside MLX itself."""
    config, source, destination, bits = parent.receive()
    prepare_process(config)
    from launcher.engine.model.convert import convert

    estimate = config.estimate
    available_bytes = estimate.budget_bytes - estimate.overhead_bytes
    gauge = make_gauge(config.hardware, this_host({}))
    try:
        convert(
            source,
            destination,
            bits,
            available_bytes - config.hardware.backend.slack_bytes,
            config.settings,
            lambda: gauge([os.getpid()]),
            competes_with_gpu(config.hardware),
            keeps_tower=bool(estimate.model_spec.available_vision),
        )
    except (OSError, ValueError, RuntimeError, MemoryError) as error:
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise LaunchError(f"Cannot quantize {estimate.model_spec.name}: {cause}.") from None
    parent.send(None)
