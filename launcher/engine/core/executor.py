"""Carrying out the scheduler's steps on the device: change blocks, run the model, sample."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import takewhile

import mlx.core as mx

from launcher.engine.core.allocator import Allocator
from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.request import Failure
from launcher.engine.protocol.scheduler_output import (
    ModelRunnerOutput,
    SamplingState,
    ScheduledSeq,
    SchedulerOutput,
)
from launcher.engine.sample.logprobs import WholePass, compute_prompt_logprobs
from launcher.engine.sample.sampler import Sampler, SamplerOutput, sample
from launcher.engine.sample.structured_output import gather_masks, mask_logits
from launcher.engine.spec_decode.draft_proposer import DraftModelProposer

Pending = Callable[[], ModelRunnerOutput]  # waits for a step

_NOT_NUMBERS = Failure(
    "engine_error",
    "The model's output is NaN or infinite. Its weights may be damaged: fetch or convert it "
    "again. If it overflows in float16, use --dtype bfloat16.",
)


class Executor:
    def __init__(
        self,
        runner: ModelRunner,
        speculator: DraftModelProposer | None,
        allocator: Allocator,
        vocab: int,
    ) -> None:
        self.runner, self.draft_proposer, self.allocator = runner, speculator, allocator
        self.across_ranks: WholePass | None = None  # in a cluster, in place of the runner's pass
        self.counts: Counter[str] = Counter()
        self._vocab = vocab
        self._samplers: dict[int, Sampler] = {}  # of the choices in the last step
        self._unmasked: set[int] = set()  # their samplers counted a token that was thrown away
        self._last: SamplerOutput | None = None

    def run(self, step: SchedulerOutput) -> Pending | None:
        if not step.continues:
            self.prepare(step)
        return self.execute(step.scheduled_seqs, step.continues)

    def execute(self, given: list[ScheduledSeq], continues: bool = False) -> Pending | None:
        """Run work of the step that was prepared last."""
        results, forward = ModelRunnerOutput(), self.across_ranks or self.runner.forward
        for each in given:
            if choice := each.prompt_logprobs_for:
                tokens = compute_prompt_logprobs(forward, each, choice, self._vocab)
                results.prompt_logprobs[choice.key] = tokens or _NOT_NUMBERS
        work, fed = self._feed([each for each in given if not each.prompt_logprobs_for], continues)
        results.scheduled_seqs = [*work, *(each for each in given if each.prompt_logprobs_for)]
        results.draft_prefilled = sum(w.num_draft_tokens for w in work) < sum(
            w.num_draft_tokens for w in given
        )
        logits, unsettled = forward(work, fed)
        if given:
            self.allocator.count_step()
        if logits is None:
            return (lambda: results) if results.prompt_logprobs else None
        if logits.shape[-1] > self._vocab:
            logits = logits[:, : self._vocab]
        rows = [(each.sampling_state.key, each) for each in work if each.sampling_state]
        samplers = [self._samplers[key] for key, each in rows for _ in range(each.length)]
        positions = [each.position + 1 + n for _, each in rows for n in range(each.length)]
        # On CUDA, reading an array moves its buffer, so the host gets a copy.
        checked = fed.astype(mx.int32) if fed is not None and len(fed) > len(rows) else None
        upload = self.runner.graph_runner.upload if self.runner.graph_runner else mx.array
        if any(each.sampling_state and each.sampling_state.matcher for _, each in rows):
            mx.async_eval(checked)
            mx.async_eval(logits, unsettled)  # the masks are made while this runs
            earlier = self._last.readable if continues and self._last else checked
            fed_tokens = [] if earlier is None else earlier.tolist()
            masks, failures = gather_masks(rows, fed_tokens, self._vocab)
            logits = mask_logits(logits, masks, upload)
            results.sampled |= failures
            self._unmasked |= failures.keys()
        self._last = sampled = sample(logits, samplers, positions, upload)
        del logits
        mx.async_eval(sampled.arrays, unsettled, checked)
        return partial(self._collect, results, rows, sampled, checked)

    def reset(self) -> None:
        mx.synchronize()
        self.runner.reset()
        if self.draft_proposer:
            self.draft_proposer.reset()
        self._samplers, self._last = {}, None

    def prepare(self, step: SchedulerOutput) -> None:
        if self.draft_proposer:
            self.draft_proposer.keep_only(step.drafted)
        while self._unmasked:
            self._samplers.pop(self._unmasked.pop(), None)
        choices = [each.sampling_state for each in step.scheduled_seqs if each.sampling_state]
        self._samplers = {c.key: self._samplers.get(c.key) or self._sampler(c) for c in choices}
        self.allocator.allow(step.buffer_bytes, step.active_bytes)
        # Activations are reserved for two layers, so one may be held when the next starts.
        most = self.allocator.weights_bytes + step.active_bytes + step.working_bytes // 2
        self.runner.layerwise_eval.most_bytes = most
        if self.draft_proposer:
            self.draft_proposer.runner.layerwise_eval.most_bytes = most
        self.runner.apply(step.blocks)

    def _sampler(self, choice: SamplingState) -> Sampler:
        request = choice.request
        return Sampler(request.sampling, choice.tokens, len(request.prompt), self._vocab)

    def _feed(
        self, given: list[ScheduledSeq], continues: bool
    ) -> tuple[list[ScheduledSeq], mx.array | None]:
        """The work, and its rows' tokens where the device has them before the host does."""
        if continues and self._last:
            return given, self._last.tokens
        if not any(each.num_draft_tokens for each in given):
            return given, None
        wanted = [
            (w.sampling_state, w.num_draft_tokens)
            for w in given
            if w.sampling_state and w.num_draft_tokens > len(w.draft_token_ids)
        ]
        drafts = self.draft_proposer.propose(wanted) if self.draft_proposer and wanted else {}
        work, fed = [], []
        for each in given:
            fed.append(mx.array([*each.tokens, *each.draft_token_ids], mx.uint32))
            if each.sampling_state and each.sampling_state.key in drafts:
                fed.append(drafts[each.sampling_state.key])
            else:
                each = each._replace(num_draft_tokens=len(each.draft_token_ids))
            work.append(each)
        return work, mx.concatenate(fed)

    def _collect(
        self,
        results: ModelRunnerOutput,
        rows: list[tuple[int, ScheduledSeq]],
        sampled: SamplerOutput,
        checked: mx.array | None,
    ) -> ModelRunnerOutput:
        # A download is quicker, but would wait for a step that overlaps. A cluster has none.
        replay = self.runner.graph_runner if self.across_ranks else None
        tokens, start = sampled.read(replay.download if replay else None), 0
        fed = checked.tolist() if checked is not None else []
        for key, each in rows:
            stop = start + each.length
            own = [token for token in tokens[start:stop] if token]
            if len(own) < each.length or key in results.sampled:
                results.sampled.setdefault(key, _NOT_NUMBERS)  # unless its grammar has failed
            else:  # every token is the model's own choice; a guess only decides how many come
                pairs = zip(fed[start + 1 : stop], own, strict=False)
                agreed = len(list(takewhile(lambda pair: pair[0] == pair[1].id, pairs)))
                results.sampled[key] = own[: agreed + 1]
                if each.num_draft_tokens:
                    self.counts.update(draft_tokens=each.num_draft_tokens, accepted_tokens=agreed)
            start = stop
        return results
