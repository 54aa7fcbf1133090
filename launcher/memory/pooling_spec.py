"""How a pooling model turns a text into one vector or one score, as its folder describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Task = Literal["generate", "embed", "rerank"]

QUERY_BLOCK = 512  # attention takes at most this many of a text's queries at once


@dataclass(frozen=True)
class DenseSpec:
    """A linear layer and its activation, which follow the pooling of an embedding model."""

    folder: str  # inside the model's folder; it holds the layer's weights
    in_features: int
    out_features: int
    bias: bool
    activation: str  # the name of torch's class, such as "Tanh"


@dataclass(frozen=True)
class PoolingSpec:
    """All that surrounds the transformer of a model that embeds or reranks."""

    task: Task
    max_length: int  # the most tokens in a text, or in a query and a document together
    dimensions: int = 1  # the size of one text's output
    prompts: Mapping[str, str] = field(default_factory=dict)  # put before a text, by name
    default_prompt: str = ""
    lower_case: bool = False

    # For embedding.
    modes: tuple[str, ...] = ()  # by sentence-transformers' names; their results are concatenated
    include_prompt: bool = True  # False leaves the prompt's tokens out of the pooling
    dense: tuple[DenseSpec, ...] = ()
    normalize: bool = False

    # For reranking.
    scores_tokens: bool = False  # a decoder's "yes" against its "no", in place of a classifier
    label_tokens: tuple[int, ...] = ()  # the ids of those two, if the folder states them
    sigmoid: bool = False

    @property
    def steps(self) -> list[str]:
        """The names of the steps from hidden states to the output, for reports."""
        if self.task == "rerank":
            head = '"yes" against "no"' if self.scores_tokens else "classifier"
            return [head, *(["sigmoid"] if self.sigmoid else [])]
        dense = [f"dense {layer.out_features}" for layer in self.dense]
        pooling = f"{' + '.join(self.modes)} pooling"
        return [pooling, *dense, *(["normalized"] if self.normalize else [])]
