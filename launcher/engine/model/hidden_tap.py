"""Read hidden states out of a model whose own code returns only logits."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.patching import patch


class HiddenTap:
    """Records the outputs of some of a model's modules, such as its final norm."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._module_ids = [id(module) for module in modules]
        self._outputs: dict[int, mx.array] | None = None  # None outside of `run`
        self._width = 0  # of the hidden states, once the model has run
        for module in {id(module): module for module in modules}.values():
            patch(module, self._record)

    def run(self, forward: Callable[[], mx.array]) -> tuple[mx.array, mx.array]:
        """Return the result of `forward`, and the modules' outputs as `[tokens, their widths]`."""
        self._outputs = {}
        try:
            logits = forward()
            outputs = [self._outputs[module_id] for module_id in self._module_ids]
        finally:
            self._outputs = None
        hidden = mx.concatenate(outputs, axis=-1)
        self._width = hidden.shape[-1]
        return logits, hidden.reshape(-1, self._width)

    def split(self, joined: mx.array) -> tuple[mx.array, mx.array]:
        """Part the two results of `run` again, after they were concatenated along the last axis."""
        logits, hidden = mx.split(joined, [joined.shape[-1] - self._width], axis=-1)
        return logits, hidden

    def _record(
        self, call: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        output = call(module, *args, **kwargs)
        if self._outputs is not None:
            # Some families' layers return their KV too, after the hidden states.
            self._outputs[id(module)] = output[0] if isinstance(output, tuple) else output
        return output
