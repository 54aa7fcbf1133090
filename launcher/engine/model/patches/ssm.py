"""Letting a store do a recurrent layer's mixing over time, and its own code the rest.

The layer runs on packed tokens, as if each were a sequence with an empty history. Its convolution
and its scan, which are all that looks back, are handed to the view that it was given as its cache.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gated_delta, ssm

from launcher.engine.model.cache_specs import Recurrence
from launcher.engine.model.caches import flatten
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.patching import patch

_active: ContextVar["RecurrentView | None"] = ContextVar("view", default=None)


class Scan(NamedTuple):
    """For each head and token:  S = decay S;  S += gain (v - delta S k) k';  y = S q."""

    q: mx.array
    k: mx.array
    v: mx.array
    decay: mx.array
    gain: mx.array
    delta: bool


class RecurrentView(ABC):
    layout: ForwardBatch
    recurrence: Recurrence
    lengths = left_padding = None  # nothing is padded

    def __getitem__(self, index: int) -> mx.array | None:
        shape = self.layout.query_start_loc[-1], 0, self.recurrence.channels
        return None if index else mx.zeros(shape, self.recurrence.dtype)

    def __setitem__(self, index: int, state: Any) -> None:  # noqa: B027
        """The store has the state already."""

    def advance(self, tokens: int) -> None: ...  # noqa: B027

    def make_mask(self, tokens: int) -> None: ...  # noqa: B027

    @abstractmethod
    def convolve(self, convolution: nn.Module, x: mx.array) -> mx.array: ...

    @abstractmethod
    def scan(self, scan: Scan) -> mx.array: ...


def route_recurrence(mixer: nn.Module) -> None:
    """Without a view, everything takes the stock path."""
    patch(mixer, _with_view)
    for module in mixer.modules():
        if isinstance(module, nn.Conv1d):
            patch(module, _convolve)
    source = sys.modules.get(type(mixer).__module__)
    for home, name, around in (
        (gated_delta, "gated_delta_ops", _gated_delta),
        (gated_delta, "gated_delta_kernel", _gated_delta),
        (source, "ssm_update", _mamba2),
    ):
        if home and hasattr(home, name) and not isinstance(getattr(home, name), partial):
            patch(home, around, name)


def _with_view(call: Callable[..., Any], mixer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    given = flatten([*args, *kwargs.values()])
    token = _active.set(next((each for each in given if isinstance(each, RecurrentView)), None))
    try:
        return call(mixer, *args, **kwargs)
    finally:
        _active.reset(token)


def _convolve(call: Callable[..., mx.array], convolution: nn.Module, x: mx.array) -> mx.array:
    view = _active.get()
    return view.convolve(convolution, x) if view else call(convolution, x)


def _gated_delta(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if view := _active.get():
        q, k, v, decay, gain = args[:5]
        return view.scan(Scan(q, k, v, decay, gain, delta=True)).astype(q.dtype), None
    return call(*args, **kwargs)


def _mamba2(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    view = _active.get()
    return _selective_scan(view, *args, **kwargs) if view else call(*args, **kwargs)


def _selective_scan(
    view: RecurrentView,
    hidden_states: mx.array,
    A_log: mx.array,
    B: mx.array,
    C: mx.array,
    D: mx.array,
    dt: mx.array,
    dt_bias: mx.array,
    state: None = None,
    time_step_limit: tuple[float, float] = (0.001, 100.0),
    mask: None = None,
    lengths: None = None,
) -> tuple[mx.array, None]:
    """With the parameters of mlx-lm's `ssm_update`."""
    step = ssm.compute_dt(dt, dt_bias, time_step_limit)
    decay = mx.exp(-mx.exp(A_log.astype(mx.float32)) * step)
    y = view.scan(Scan(C, B, hidden_states, decay, step, delta=False))
    return (y + hidden_states * D[:, None]).astype(hidden_states.dtype), None
