"""The sentence-transformers side of embeddings.py, which starts it with a folder and a dtype.

Each line of input is a JSON list of texts and a batch size. Each line of output has the seconds
that they took, and their float32 vectors in base64.
"""

import base64
import json
import sys
import time

from sentence_transformers import SentenceTransformer


def main() -> None:
    folder, dtype = sys.argv[1:]
    model = SentenceTransformer(folder, model_kwargs={"dtype": dtype})
    print(f"sentence-transformers runs on {model.device}", file=sys.stderr)
    for line in sys.stdin:
        texts, batch_size = json.loads(line)
        began = time.perf_counter()
        vectors = model.encode(texts, batch_size=batch_size)
        seconds = time.perf_counter() - began
        encoded = base64.b64encode(vectors.astype("float32").tobytes()).decode()
        print(json.dumps([seconds, encoded]), flush=True)


if __name__ == "__main__":
    main()
