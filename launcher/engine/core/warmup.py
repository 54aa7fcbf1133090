"""Running the shapes that a plan can reach, so that no user waits for a kernel to compile."""

from collections.abc import Iterator
from itertools import count

from launcher.engine.core.engine import Engine
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.errors import LaunchError
from launcher.progress import progress

_SAMPLINGS = (
    SamplingParams(temperature=1.0),
    SamplingParams(temperature=0.7, top_p=0.9, top_k=20),
    SamplingParams(presence_penalty=0.1, logit_bias={0: 0.1}, logprobs=2),
    SamplingParams(),
)


def warm_up(engine: Engine) -> None:
    """Go through the engine itself, so that the budget holds here too."""
    rounds, serial = list(_rounds(engine)), count()
    with progress("Warming up", len(rounds), unit="round") as bar:
        for requests in rounds:
            for length, max_tokens, sampling in requests:
                number = next(serial)
                length = min(length, engine.scheduler.capacity.max_model_len - max_tokens)
                if prompt := [(number + index) % 64 for index in range(length)]:
                    engine.add(Request(-1 - number, prompt, max_tokens, sampling))
            _drain(engine)
            bar.update()
    engine.scheduler.drop_prompt_cache()
    engine.step()
    engine.scheduler.queue.counts.clear()
    engine.executor.counts.clear()


def _drain(engine: Engine) -> None:
    while engine.scheduler.queue.running or engine.scheduler.queue.waiting:
        for output in engine.step():
            if output.failure:
                raise LaunchError(f"The warm-up failed. {output.failure.message}")


def _rounds(engine: Engine) -> Iterator[list[tuple[int, int, SamplingParams]]]:
    batch = engine.scheduler.config.batch
    length = 2
    while length < batch.prefill_step:
        yield [(length + 1, 2, SamplingParams())]
        length += max(length // 2, 1)
    yield [(batch.prefill_step + 1, 2, SamplingParams())]
    for sampling in _SAMPLINGS:
        yield [(8, 4, sampling)]
    # Rows that end one after another pass through every batch size.
    rows = range(min(batch.parallel, 64))
    yield [(8, 12 + row, SamplingParams()) for row in rows]
    yield [(8, 6 + row // 4, _SAMPLINGS[row % len(_SAMPLINGS)]) for row in rows]
    yield [(8, 6, _SAMPLINGS[1]) for _ in rows]
