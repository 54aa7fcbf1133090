"""The activations that a product can apply to its gate and up sums, and finding an MLP's own."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.nn as nn
import numpy as np

from launcher.engine.backends.cuda.pattern_match import Floats, agree, answering, noise, run_trial
from launcher.engine.model.mlx_lm_compat import SwitchGLU

PARTS = ("gate_proj", "up_proj", "down_proj")

# From small enough to tell two curves apart, to large enough to meet any clamp.
_SIZES = np.array([1, 4, 1000], np.float32).reshape(3, 1, 1)


@dataclass(frozen=True)
class GatedActivation:
    """The same function of `gate` and `up`, in CUDA and in NumPy."""

    source: str
    plain: Callable[[Floats, Floats], Floats]


def _swish(x: Floats, steepness: float | Floats) -> Floats:
    return x * (1 + np.tanh(steepness * x / 2)) / 2


GATES = {
    "swiglu": GatedActivation("swish(gate, 1) * up", lambda gate, up: _swish(gate, 1) * up),
    "geglu": GatedActivation(
        "swish(gate, 1.5957691f + 0.0713548f * gate * gate) * up",
        lambda gate, up: _swish(gate, 1.5957691 + 0.0713548 * gate * gate) * up,
    ),
    "clamped_swiglu": GatedActivation(
        "swish(fminf(gate, 7), 1.702f) * (fmaxf(fminf(up, 7), -7) + 1)",
        lambda gate, up: _swish(gate.clip(max=7), 1.702) * (up.clip(-7, 7) + 1),
    ),
}


def gate_of(mlp: nn.Module, inputs: int, hidden: int) -> GatedActivation | None:
    """The gate with which the module computes `down(gate(gate_proj(x), up_proj(x)))`, if any."""
    gate, up = noise(0, 2, 3, 1, hidden) * _SIZES
    if isinstance(mlp, SwitchGLU):
        activated = run_trial(mlp.activation, {}, up, gate)
    else:
        activated = _input_of_down(mlp, inputs, gate, up)
    size = (1 + abs(gate)) * (1 + abs(up))
    return next((g for g in GATES.values() if agree(activated, g.plain(gate, up), size)), None)


def _input_of_down(mlp: nn.Module, inputs: int, gate: Floats, up: Floats) -> Floats | None:
    x, y = noise(1, 2, 3, 1, inputs) * _SIZES
    seen: list[Floats] = []

    def down(activated: Floats) -> Floats:
        seen.append(activated)
        return y

    stand_ins = dict(zip(PARTS, (answering(x, gate), answering(x, up), down), strict=True))
    return seen[0] if agree(run_trial(mlp, stand_ins, x), y) and len(seen) == 1 else None
