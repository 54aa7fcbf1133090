"""Record what sentence-transformers gives for the tiny pooling models, in pooling_reference.json.

The tests need no PyTorch. After a change to those models, run this where it is installed:

    python -m tests.support.pooling_reference
"""

import json
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import pooling_models
from tests.support.pooling_models import PAIR_TEMPLATE, QUERY, TEXTS

REFERENCE = Path(__file__).with_suffix(".json")
STRIDE = 8  # only every eighth number of a vector is kept


def main():
    from sentence_transformers import CrossEncoder, SentenceTransformer

    def rounded(values):
        return values.astype(float).round(5).tolist()

    libraries = {name: version(name) for name in ("sentence-transformers", "transformers")}
    reference = {"made with": libraries}
    with TemporaryDirectory() as scratch:
        for family in pooling_models.EMBEDDERS:
            folder = pooling_models.write_embedder(Path(scratch, "embed", family), family)
            model = SentenceTransformer(str(folder), device="cpu")
            for prompt_name in (None, "query"):
                vectors = model.encode(TEXTS, prompt_name=prompt_name, batch_size=1)
                reference[f"embed {family} {prompt_name}"] = rounded(vectors[:, ::STRIDE])
        for family in pooling_models.RERANKERS:
            folder = pooling_models.write_reranker(Path(scratch, "rerank", family), family)
            if family == "qwen3":
                (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
            model = CrossEncoder(str(folder), device="cpu")
            scores = model.predict([(QUERY, text or " ") for text in TEXTS], batch_size=1)
            reference[f"rerank {family}"] = rounded(scores)
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in reference.items()]
    REFERENCE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
