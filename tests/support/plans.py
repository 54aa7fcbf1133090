"""Make plans and run engines in the test's own process."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from launcher.engine.protocol.config import EngineConfig
from launcher.hardware.gauge import Reading
from launcher.hardware.machine import Hardware
from launcher.planner import Planner
from launcher.settings.layers import environment_layers, flag_layer
from launcher.settings.profiles import load_profile
from launcher.settings.schema import FastPathSettings
from launcher.settings.sizes import GIB

MACHINE = Hardware("cpu", "Synthetic CPU", 16 * GIB, 16 * GIB, "RAM", True, 16 * GIB)


def size_here(name, dtypes, settings):
    """Size a model in this process, where `model_sizer` would start a child."""
    if name != settings.model.name:
        return _size(name, tuple(dtypes), None, None, False, None)
    kv = settings.kv
    return _size(
        name,
        tuple(dtypes),
        kv.bits,
        kv.max_size,
        settings.model.trust_remote_code,
        settings.model.adapter,
        settings.cluster.split if settings.cluster.nodes else None,
        len(settings.cluster.nodes),
        settings.model.revision,
        settings.model.draft,
        settings.model.stated_task,
    )


def _size(
    name,
    dtypes,
    kv_bits,
    max_kv_size,
    trust,
    adapter,
    split=None,
    ranks=0,
    revision=None,
    draft=None,
    task=None,
):
    """Size a model once for each state of its files."""
    paths = [path for folder in (name, adapter, draft) if folder for path in Path(folder).glob("*")]
    times = frozenset((path, path.stat().st_ctime_ns) for path in paths if path.exists())
    return _size_once(
        times,
        name,
        dtypes,
        kv_bits,
        max_kv_size,
        trust,
        adapter,
        split,
        ranks,
        revision,
        draft,
        task,
    )


@cache
def _size_once(
    _times, name, dtypes, kv_bits, max_kv_size, trust, adapter, split, ranks, revision, draft, task
):
    from launcher.engine.sizing.measure import size_model

    return size_model(
        name,
        list(dtypes),
        kv_bits,
        max_kv_size,
        trust,
        adapter,
        None,
        split,
        ranks,
        revision,
        draft,
        task,
    )


def plan_for(model=None, overrides=None, *, profile="cpu", hardware=MACHINE, environ=None, **asked):
    """Plan `model` for a synthetic CPU machine. `hardware=None` simulates the profile's machine."""
    flags = {**({"model.name": str(model)} if model else {}), **(overrides or {})}
    layers = (*environment_layers(environ or {}), flag_layer(flags))
    planner = Planner(
        hardware or MACHINE, load_profile(str(profile)), layers, environ or {}, size_here
    )
    return (planner if hardware else planner.simulated()).plan(size_default_model=False, **asked)


def with_kernels(plan, **changes):
    """Turn on CUDA's fast paths in a CPU plan, for the emulator or the test's own GPU."""
    resolved = plan.merged
    for name, value in FastPathSettings(openblas=False, **changes):
        resolved = resolved.derive(f"fast.{name}", value, "a test")
    return replace(plan, merged=resolved)


def start(plan, read=lambda: Reading(None, None)):
    """Start the plan's engine, and return it with its `EngineInfo`."""
    from launcher.engine.core.process_setup import prepare_process
    from launcher.engine.core.startup import start_engine

    config = EngineConfig.from_plan(plan)
    prepare_process(config)
    names = filter(None, (plan.settings.model.name, plan.settings.model.draft))
    return start_engine(config, [Path(name) for name in names], read)


def engine_for(model, overrides=None):
    """Start an engine whose behaviour does not depend on timing.

    Tiny models repeat themselves, so n-gram lookup is off unless it is asked for. The engine's
    clock stands still, so speculative decoding never turns itself off.
    """
    engine, _ = start(plan_for(model, {"model.lookup_tokens": 0, **(overrides or {})}))
    engine.clock = lambda: 0.0
    return engine


def run(engine, requests, every=0):
    """Run requests to their end, and return the outputs by request id.

    With `every`, one request is added every so many steps. Otherwise all are added at once.
    """
    outputs = {request.id: [] for request in requests}
    waiting = list(requests)
    steps = 0
    while waiting or engine.busy:
        while waiting and (not every or steps % every == 0):
            engine.add(waiting.pop(0))
            if every:
                break
        for output in engine.step():
            outputs[output.request_id].append(output)
        steps += 1
    return outputs


def tokens_of(outputs):
    return [output.token.id for output in outputs]


def watch(engine):
    """Return a list that receives the `SchedulerOutput` of every step from now on."""
    steps = []
    execute = engine.executor.run

    def record(scheduler_output):
        steps.append(scheduler_output)
        return execute(scheduler_output)

    engine.executor.run = record
    return steps


def rows_of(step):
    """Return the sequences that decode in a step."""
    return [seq for seq in step.scheduled_seqs if seq.sampling_state]


def chunks_of(step):
    """Return the lengths of a step's prefill chunks."""
    return [len(seq.tokens) for seq in step.scheduled_seqs if not seq.sampling_state]
