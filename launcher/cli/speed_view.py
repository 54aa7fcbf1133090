"""Print an estimate of speed, always with its range and as an estimate."""

from typing import Any

from launcher.cli.render import console


def format_rate(speed: dict[str, Any]) -> str:
    """Format an estimate for a table, as in "95 (71-120)"."""
    low, high = speed["range"]
    return f"{speed['decode_tokens_per_s']:,g} ({low:,g}-{high:,g})"


def describe_rate(speed: dict[str, Any]) -> str:
    low, high = speed["range"]
    return f"about {speed['decode_tokens_per_s']:,g} tokens a second ({low:,g} to {high:,g})"


def print_speed(speed: dict[str, Any] | None, hardware: dict[str, Any]) -> None:
    """Print a model's speed and its basis, or else how to get one if the chip is unknown."""
    if speed:
        console().print(
            f"Speed: {describe_rate(speed)} for one request with a short prompt, without "
            "speculation.",
            soft_wrap=True,
        )
        basis = f"That is an estimate: {speed['basis']}. `launch bench` measures it."
        console().print(basis, style="dim", soft_wrap=True)
    elif not hardware["bandwidth_gb_per_s"]:
        console().print(
            f"Speed: no estimate, since the memory bandwidth of {hardware['name']} is not known. "
            "Give it in GB/s with --chip.",
            soft_wrap=True,
        )
