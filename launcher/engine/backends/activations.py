"""The gated activations that a matmul kernel can fuse, and detecting which one an MLP uses."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.nn as nn
import numpy as np

from launcher.engine.backends.pattern_match import (
    Floats,
    is_close,
    random_values,
    run_trial,
    stub_layer,
)
from launcher.engine.model.mlx_lm_compat import SwitchGLU

MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

# Scales of the test inputs: from small enough to tell two activations apart, to large enough to
# reach any clamp.
_MAGNITUDES = np.array([1, 4, 1000], np.float32).reshape(3, 1, 1)


@dataclass(frozen=True)
class GatedActivation:
    """A function of `gate` and `up`, as a CUDA expression and as a NumPy reference."""

    source: str
    reference: Callable[[Floats, Floats], Floats]


def swish(x: Floats, steepness: float | Floats = 1) -> Floats:
    """Return `x * sigmoid(steepness * x)`, which is SiLU by default."""
    return x * (1 + np.tanh(steepness * x / 2)) / 2


ACTIVATIONS = {
    "swiglu": GatedActivation("swish(gate, 1) * up", lambda gate, up: swish(gate, 1) * up),
    # GELU's tanh approximation, rewritten as a swish.
    "geglu": GatedActivation(
        "swish(gate, 1.5957691f + 0.0713548f * gate * gate) * up",
        lambda gate, up: swish(gate, 1.5957691 + 0.0713548 * gate * gate) * up,
    ),
    "clamped_swiglu": GatedActivation(
        "swish(fminf(gate, 7), 1.702f) * (fmaxf(fminf(up, 7), -7) + 1)",
        lambda gate, up: swish(gate.clip(max=7), 1.702) * (up.clip(-7, 7) + 1),
    ),
}


def match_activation(
    mlp: nn.Module, hidden_size: int, intermediate_size: int
) -> GatedActivation | None:
    """Return the known activation with which `mlp` computes `down(activation(gate, up))`.

    Return None if the module computes anything else.
    """
    seed = 0
    gate, up = random_values(seed, 2, len(_MAGNITUDES), 1, intermediate_size) * _MAGNITUDES
    if isinstance(mlp, SwitchGLU):
        activated = run_trial(mlp.activation, {}, up, gate)  # mlx-lm passes `up` first
    else:
        activated = _input_of_down(mlp, hidden_size, gate, up)
    magnitude = (1 + abs(gate)) * (1 + abs(up))
    for activation in ACTIVATIONS.values():
        if is_close(activated, activation.reference(gate, up), magnitude):
            return activation
    return None


def _input_of_down(mlp: nn.Module, hidden_size: int, gate: Floats, up: Floats) -> Floats | None:
    """Run `mlp` with stubs for its projections, and return the input of `down_proj`.

    Return None unless the MLP passes its input unchanged to `gate_proj` and `up_proj`, calls
    `down_proj` once, and returns that result unchanged.
    """
    x, y = random_values(1, 2, 3, 1, hidden_size) * _MAGNITUDES
    down_inputs: list[Floats] = []

    def down(activated: Floats) -> Floats:
        down_inputs.append(activated)
        return y

    stubs = dict(zip(MLP_PROJECTIONS, (stub_layer(x, gate), stub_layer(x, up), down), strict=True))
    output = run_trial(mlp, stubs, x)
    return down_inputs[0] if is_close(output, y) and len(down_inputs) == 1 else None
