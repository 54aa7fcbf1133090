"""Choose the runner and the `Proposer` for what an engine drafts with."""

from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.spec_decode.block_proposer import BlockProposer, BlockRunner
from launcher.engine.spec_decode.draft_proposer import DraftModelProposer
from launcher.engine.spec_decode.head_proposer import HeadProposer
from launcher.engine.spec_decode.head_runner import BoundHead, HeadRunner
from launcher.engine.spec_decode.heads.base import BlockHead
from launcher.engine.spec_decode.proposer import Drafter, Proposer


def make_head_runner(target: ModelRunner, bound: BoundHead) -> HeadRunner:
    runner_type = BlockRunner if isinstance(bound.head, BlockHead) else HeadRunner
    return runner_type(target, bound)


def make_proposer(config: EngineConfig, target: ModelRunner, drafter: Drafter) -> Proposer:
    settings = config.settings
    estimate = config.estimate
    if isinstance(drafter, BlockRunner):
        return BlockProposer(drafter, settings.model.draft_tokens)
    if isinstance(drafter, HeadRunner):
        return HeadProposer(drafter)
    if drafter and estimate.draft:
        return DraftModelProposer(
            target, drafter, estimate.draft.model_spec, settings.batch.mixed_prefill_step
        )
    return Proposer(target)
