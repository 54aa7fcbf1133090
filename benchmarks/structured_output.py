"""Measure structured output on a running server. It needs the `test` extra.

python benchmarks/structured_output.py validity URL FOLDER   # FOLDER holds JSON Schemas
python benchmarks/structured_output.py speed URL
python benchmarks/structured_output.py stalls URL
"""

import json
import random
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from typing import Any

import click
import httpx
import jsonschema
import openai
import psutil

# No completion of a usual length satisfies this schema, so every token is constrained.
_ENDLESS_SCHEMA = {
    "type": "array",
    "minItems": 1000,
    "items": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 30}, "people": {"type": "integer"}},
        "required": ["city", "people"],
        "additionalProperties": False,
    },
}


def _complete(url: str, schema: Any, **options: Any) -> Any:
    if schema is not None:
        named = {"name": "answer", "schema": schema, "strict": True}
        options["response_format"] = {"type": "json_schema", "json_schema": named}
    client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
    messages: Any = [{"role": "user", "content": "Write a short example in JSON."}]
    return client.chat.completions.create(model="", messages=messages, **options)


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("url")
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--sample", default=200)
@click.option("--max-tokens", default=300)
@click.option(
    "--favour", default=0.0, help="A logit bias for closing marks, to end a random model."
)
def validity(url: str, folder: Path, sample: int, max_tokens: int, favour: float) -> None:
    """Count the outcomes (valid, invalid, refused and so on) for a seeded sample of schemas."""
    bias = {}
    for mark in '"]},':
        body = {"prompt": mark, "add_special_tokens": False}
        (token,) = httpx.post(url.removesuffix("/v1") + "/tokenize", json=body).json()["tokens"]
        bias[token] = favour
    options = {"max_tokens": max_tokens, "temperature": 0.7, "logit_bias": bias}

    def outcome(path: Path) -> str:
        """Request a completion for the schema in `path`, and classify the result."""
        text = path.read_text()
        try:
            reply = _complete(url, json.loads(text), seed=paths.index(path), **options)
        except openai.BadRequestError as error:
            return "failed while answering" if error.code == "schema_too_complex" else "refused"
        if reply.choices[0].finish_reason != "stop":
            return "cut off"
        try:  # in decimals, since a float is seldom an exact multiple
            value = json.loads(reply.choices[0].message.content, parse_float=Decimal)
            schema = json.loads(text, parse_float=Decimal)
            jsonschema.validators.validator_for(schema)(schema).validate(value)
        except (ValueError, jsonschema.ValidationError) as error:
            click.echo(f"{path}: {str(error).splitlines()[0]}", err=True)
            return "invalid"
        return "valid"

    paths = random.Random(0).sample(sorted(folder.rglob("*.json")), sample)
    with ThreadPoolExecutor(8) as pool:
        click.echo(json.dumps(Counter(pool.map(outcome, paths))))


@main.command()
@click.argument("url")
@click.option("--rows", default=8, help="Requests in a batch. Half never have a schema.")
@click.option("--max-tokens", default=64)
@click.option("--rounds", default=7)
@click.option("--pid", type=int, help="Count this server's CPU time, for a CPU that is shared.")
def speed(url: str, rows: int, max_tokens: int, rounds: int, pid: int | None) -> None:
    """Measure how much constrained requests slow the unconstrained ones in their batch."""

    def clock() -> float:
        if pid is None:
            return time.perf_counter()
        server = psutil.Process(pid)
        return sum(sum(process.cpu_times()[:2]) for process in [server, *server.children()])

    def seconds(schema: Any) -> float:
        began = clock()
        _complete(
            url, schema, max_tokens=max_tokens, temperature=0, extra_body={"ignore_eos": True}
        )
        return clock() - began

    def free_rate(other_schema: Any) -> float:
        with ThreadPoolExecutor(rows) as pool:
            times = list(pool.map(seconds, [None, other_schema] * (rows // 2)))
        return max_tokens / statistics.mean(times[::2])

    free_rate(_ENDLESS_SCHEMA)  # warms the server up
    pairs = [(free_rate(None), free_rate(_ENDLESS_SCHEMA)) for _ in range(rounds)]
    ratios = sorted(mixed / free for free, mixed in pairs)
    baseline = statistics.median(pair[0] for pair in pairs)
    click.echo(f"A free row beside free rows: {baseline:.1f} tok/s")
    click.echo(f"Beside held rows: {statistics.median(ratios):.2f} of that")
    click.echo(f"Rounds: {ratios[0]:.2f} to {ratios[-1]:.2f}")


def _costly_schemas() -> dict[str, Any]:
    """Return schemas that are expensive to compile, after two cheap cases for comparison."""

    def optional(count: int) -> Any:
        return {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(count)}}

    def alternatives(name: str) -> Any:
        return {"anyOf": [{"properties": {f"{name}{n}": {"type": "null"}}} for n in range(10)]}

    links = {f"d{n}": {"properties": {"n": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(1000)}
    words = {"properties": {"word": {"enum": [f"word{n}" for n in range(2000)]}}}
    return {
        "no schema": None,
        "an ordinary schema": _ENDLESS_SCHEMA,
        "510 optional properties": optional(510),
        "5,000 optional properties": optional(5000),
        "a chain of 1,000 $refs": {"$defs": links | {"d1000": {}}, "$ref": "#/$defs/d0"},
        "1,000 combinations of 2,000 words": {"allOf": [words, *map(alternatives, "abc")]},
    }


@main.command()
@click.argument("url")
@click.option("--choices", default=2, help="How many answers each schema's request asks for.")
def stalls(url: str, choices: int) -> None:
    """Show the token gaps of an unconstrained stream while costly schemas are compiled."""
    gaps: list[float] = []
    finished = threading.Event()

    def read_free_streams() -> None:
        """Keep an unconstrained stream running, and record the gaps between its tokens."""
        body = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}
        body |= {"temperature": 1, "logprobs": 0}  # so that every token is an event
        while not finished.is_set():
            with httpx.stream("POST", f"{url}/completions", json=body, timeout=60) as response:
                previous = None
                for _ in (line for line in response.iter_lines() if line.startswith("data")):
                    now = time.perf_counter()
                    if previous:
                        gaps.append(now - previous)
                    previous = now
                    if finished.is_set():
                        break

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read_free_streams)
        try:
            _complete(url, None, max_tokens=40, n=choices)  # warms the server and the client up
            for name, schema in _costly_schemas().items():
                gaps.clear()
                began = time.perf_counter()
                try:
                    _complete(url, schema, max_tokens=40, n=choices, seed=0, temperature=1)
                    status = 200
                except openai.BadRequestError:
                    status = 400
                seconds = time.perf_counter() - began
                time.sleep(0.5)
                usual = 1000 * statistics.median(gaps)
                longest = 1000 * max(gaps)
                click.echo(
                    f"{name}: {status} in {seconds:.1f} s; "
                    f"usual gap {usual:.0f} ms, longest {longest:.0f} ms"
                )
        finally:
            finished.set()
        reader.result()


if __name__ == "__main__":
    main()
