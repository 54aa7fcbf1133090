"""Hand a recurrent layer's convolution and scan to a store, and let mlx-lm's code do the rest.

The layer runs on packed tokens, as if each token were a sequence with an empty history. Only the
convolution and the scan look at earlier tokens, and both go to the layer's `RecurrentView`.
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

_active_view: ContextVar["RecurrentView | None"] = ContextVar("view", default=None)


class StockScan(NamedTuple):
    """A scan as a call of mlx-lm's own function, which has a kernel on Metal."""

    function: Callable[..., tuple[mx.array, mx.array]]  # takes the terms, and then the state
    terms: tuple[mx.array, ...]  # their first two axes hold the tokens
    loops: bool = False  # the function has no kernel here, and takes one token after another

    def of(self, select: Callable[[mx.array], mx.array]) -> "StockScan":
        """Return the scan of the tokens that `select` takes from each term."""
        return self._replace(terms=tuple(map(select, self.terms)))

    def run(self, state: mx.array) -> tuple[mx.array, mx.array]:
        """Return the outputs and the new state."""
        return self.function(*self.terms, state)


class Scan(NamedTuple):
    """The terms of a linear recurrence, which covers both gated delta and Mamba-2.

    For each head and token:  S = decay S;  S += gain (v - delta S k) k';  y = S q.
    """

    q: mx.array
    k: mx.array
    v: mx.array
    decay: mx.array
    gain: mx.array
    delta: bool
    stock: StockScan | None = None  # the same scan, for a store without a kernel


class RecurrentView(ABC):
    """The cache of a recurrent layer. To mlx-lm it looks like an `ArraysCache` with no history."""

    layout: ForwardBatch
    recurrence: Recurrence
    lengths = left_padding = None  # nothing is padded

    def __getitem__(self, index: int) -> mx.array | None:
        num_rows = self.layout.query_start_loc[-1] if self.layout.packed else 1
        shape = num_rows, 0, self.recurrence.channels
        return None if index else mx.zeros(shape, self.recurrence.dtype)

    def __setitem__(self, index: int, state: Any) -> None:  # noqa: B027
        """Ignore the layer's new state, since the store has already updated its own."""

    def advance(self, tokens: int) -> None: ...  # noqa: B027

    def make_mask(self, tokens: int) -> None: ...  # noqa: B027

    @abstractmethod
    def convolve(self, convolution: nn.Module, x: mx.array) -> mx.array:
        """Apply the depthwise convolution to each sequence, and update its stored history."""

    @abstractmethod
    def scan(self, scan: Scan) -> mx.array:
        """Run the recurrence for each sequence, and update its stored state."""


def route_recurrence(mixer: nn.Module) -> None:
    """Patch a mixer to use a `RecurrentView`. With any other cache it takes mlx-lm's path."""
    patch(mixer, _with_view)
    for module in mixer.modules():
        if isinstance(module, nn.Conv1d):
            patch(module, _convolve)
    source = sys.modules.get(type(mixer).__module__)
    for owner, name, around in (
        (gated_delta, "gated_delta_ops", partial(_gated_delta, True)),
        (gated_delta, "gated_delta_kernel", partial(_gated_delta, False)),
        (source, "ssm_update", _mamba2),
    ):
        if owner and hasattr(owner, name) and not isinstance(getattr(owner, name), partial):
            patch(owner, around, name)


def _with_view(call: Callable[..., Any], mixer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call the mixer, with its view made known to the patched functions inside it."""
    arguments = flatten([*args, *kwargs.values()])
    view = next((argument for argument in arguments if isinstance(argument, RecurrentView)), None)
    token = _active_view.set(view)
    try:
        return call(mixer, *args, **kwargs)
    finally:
        _active_view.reset(token)


def _convolve(call: Callable[..., mx.array], convolution: nn.Module, x: mx.array) -> mx.array:
    view = _active_view.get()
    return view.convolve(convolution, x) if view else call(convolution, x)


def _gated_delta(loops: bool, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if view := _active_view.get():
        q, k, v, decay, gain = args[:5]
        scan = Scan(q, k, v, decay, gain, delta=True, stock=StockScan(call, args[:5], loops))
        return view.scan(scan).astype(q.dtype), None
    return call(*args, **kwargs)


def _mamba2(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    view = _active_view.get()
    return _selective_scan(view, call, *args, **kwargs) if view else call(*args, **kwargs)


def _selective_scan(
    view: RecurrentView,
    ssm_update: Callable[..., tuple[mx.array, mx.array]],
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
    """Run Mamba-2's scan on a view. The other parameters are those of mlx-lm's `ssm_update`."""

    def without_skip(
        x: mx.array, B: mx.array, C: mx.array, dt: mx.array, state: mx.array
    ) -> tuple[mx.array, mx.array]:
        return ssm_update(x, A_log, B, C, mx.zeros_like(D), dt, dt_bias, state, time_step_limit)

    stock = StockScan(without_skip, (hidden_states, B, C, dt))
    step = ssm.compute_dt(dt, dt_bias, time_step_limit)
    decay = mx.exp(-mx.exp(A_log.astype(mx.float32)) * step)
    y = view.scan(Scan(C, B, hidden_states, decay, step, delta=False, stock=stock))
    return (y + hidden_states * D[:, None]).astype(hidden_states.dtype), None
