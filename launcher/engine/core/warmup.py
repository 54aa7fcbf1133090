"""Run a range of prompts, batch sizes and pictures, so that kernels compile before serving."""

from collections.abc import Iterator
from itertools import count

from launcher.engine.core.engine import Engine
from launcher.engine.protocol.images import ImageItem, Pixels
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.errors import LaunchError
from launcher.memory.image_layouts import Size
from launcher.progress import progress

_SAMPLING_PARAMS = (
    SamplingParams(temperature=1.0),
    SamplingParams(temperature=0.7, top_p=0.9, top_k=20),
    SamplingParams(temperature=0.7, top_p=0.9, top_k=200),
    SamplingParams(presence_penalty=0.1, logit_bias={0: 0.1}, logprobs=2),
    SamplingParams(),
)
_PICTURE_SIZES = Size(320, 240), Size(1920, 1080), Size(8192, 8192)  # the last becomes the largest


def warm_up(engine: Engine) -> None:
    """Run dummy requests through the engine, and then clear its prompt cache and counters.

    The requests go through the scheduler, so the budget holds during the warm-up too.
    """
    rounds = list(_rounds(engine))
    num_plain_rounds = len(rounds)
    if engine.executor.proposer.runner:
        rounds += [[(8, 24, sampling)] * size for sampling in _SAMPLING_PARAMS for size in (1, 5)]
    picture_sizes = _picture_sizes(engine)
    serial = count()
    with progress("Warming up", len(picture_sizes) + len(rounds), unit="round") as bar:
        for size in picture_sizes:
            engine.add(_picture_request(engine, -1 - next(serial), size))
            _drain(engine)
            bar.update()
        for round_index, requests in enumerate(rounds):
            if round_index == num_plain_rounds:
                # Compiling makes steps slow, which would otherwise stop the drafting.
                engine.scheduler.spec_scheduler.ignore_times()
            for length, max_tokens, sampling in requests:
                number = next(serial)
                length = min(length, engine.scheduler.capacity.max_model_len - max_tokens)
                prompt = [(number + index) % 64 for index in range(length)]
                if prompt:
                    request_id = -1 - number  # real requests count up from 0
                    engine.add(Request(request_id, prompt, max_tokens, sampling))
            _drain(engine)
            bar.update()
    engine.scheduler.drop_prompt_cache()
    engine.step()  # frees the dropped blocks on the device
    engine.scheduler.queue.counts.clear()
    engine.executor.counts.clear()


def _drain(engine: Engine) -> None:
    """Step until every request has finished. Raise if one fails."""
    while engine.scheduler.queue.running or engine.scheduler.queue.waiting:
        for output in engine.step():
            if output.failure:
                raise LaunchError(f"The warm-up failed. {output.failure.message}")


def _picture_sizes(engine: Engine) -> list[Size]:
    """Return the sizes of picture to run: those that the tower takes and the context holds."""
    capacity = engine.scheduler.capacity
    vision = capacity.costs.model_spec.vision
    if not vision:
        return []
    sizes = {vision.layout.resized(size, vision.max_pixels) for size in _PICTURE_SIZES}
    max_tokens = capacity.max_model_len - 8  # leaves room for the text around it
    return sorted(size for size in sizes if vision.layout.num_tokens(size) <= max_tokens)


def _picture_request(engine: Engine, request_id: int, size: Size) -> Request:
    """Return a request for a black picture between a few tokens of text."""
    vision = engine.scheduler.capacity.costs.model_spec.vision
    assert vision
    item = ImageItem(2, vision.layout.num_tokens(size), Pixels.of(size, bytes(3 * size.pixels)))
    prompt = [0, 1, *[vision.layout.image_token_id] * item.length, 2, 3]
    return Request(request_id, prompt, max_tokens=4, mm_items=(item,))


def _rounds(engine: Engine) -> Iterator[list[tuple[int, int, SamplingParams]]]:
    """Yield groups of requests to run together, as (prompt length, max_tokens, sampling)."""
    batch = engine.scheduler.config.batch
    length = 2  # of the prefill chunk; a prompt's last token is decoded, so it has one more
    while length < batch.prefill_step:
        yield [(length + 1, 2, SamplingParams())]
        length += max(length // 2, 1)
    yield [(batch.prefill_step + 1, 2, SamplingParams())]
    for sampling in _SAMPLING_PARAMS:
        yield [(8, 4, sampling)]
    # Sequences that end one after another pass through every batch size, up to 64.
    seq_indices = range(min(batch.parallel, 64))
    yield [(8, 12 + index, SamplingParams()) for index in seq_indices]
    # Then the sampler's kernels: for mixed batches of shrinking size, and for a uniform one.
    yield [
        (8, 6 + index // 4, _SAMPLING_PARAMS[index % len(_SAMPLING_PARAMS)])
        for index in seq_indices
    ]
    yield [(8, 6, _SAMPLING_PARAMS[1]) for _ in seq_indices]
