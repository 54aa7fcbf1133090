"""Measure what n-gram speculation gains on a code edit, and what it costs on open text.

    python benchmarks/lookup.py URL_WITHOUT URL_WITH

Both servers run the same chat model, the first with --lookup-tokens 0. Their rounds alternate.
"""

import sys
import time
from statistics import median

from openai import OpenAI

ROUNDS = 3
MAX_TOKENS = 130
CODE = """\
def total_price(items, tax_rate):
    total = 0
    for item in items:
        if item.quantity <= 0:
            continue
        total += item.price * item.quantity
    if total > 100:
        total = total * 0.95
    return round(total * (1 + tax_rate), 2)


def cheapest(items):
    best = None
    for item in items:
        if best is None or item.price < best.price:
            best = item
    return best
"""
PROMPTS = {
    "edit": f"Here is a Python file:\n```python\n{CODE}```\n"
    "Rename the variable `total` to `amount`, and give the whole file again.",
    "open text": "Write a short story about a lighthouse keeper.",
}


def run_request(client: OpenAI, prompt: str) -> tuple[float, str | None]:
    """Return the tokens per second and the text of one greedy completion."""
    began = time.perf_counter()
    response = client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": prompt}],
        max_tokens=MAX_TOKENS,
        temperature=0,
    )
    assert response.usage
    speed = response.usage.completion_tokens / (time.perf_counter() - began)
    return speed, response.choices[0].message.content


def main(urls: list[str]) -> None:
    clients = [OpenAI(base_url=url, api_key="unused") for url in urls]
    for name, prompt in PROMPTS.items():
        _, *rounds = [
            [run_request(client, prompt) for client in clients] for _ in range(1 + ROUNDS)
        ]
        without, with_lookup = (
            median(speed for speed, _ in server_results)
            for server_results in zip(*rounds, strict=True)
        )
        is_same = len({text for results in rounds for _, text in results}) == 1
        print(f"{name}: {without:.1f} -> {with_lookup:.1f} tok/s, the same answer: {is_same}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1:])
