"""`launch serve` and `launch generate`."""

import os
import sys

import click

from launcher.cli.options import PlanCommand, gather_planner, one_model


@click.command(cls=PlanCommand, epilog="Example: launch serve ./my-model --port 9000")
@click.argument("model", required=False)
def serve(model: str | None) -> None:
    """Print a short plan, then serve it over HTTP. MODEL is the same as --model."""
    from launcher.cli.announce import announce

    plan = announce(gather_planner(model=model))
    if plan.settings.cluster.rank:
        from server.follower import follow as run
    else:
        from server.run import serve as run
    run(plan)


@click.command(cls=PlanCommand, epilog="Example: launch generate 'Name three rivers.'")
@click.argument("prompt")
@click.option("--max-tokens", type=click.IntRange(1), help="The longest answer.")
@click.option("--temperature", type=click.FloatRange(0, 2), help="Default: the model's own.")
@click.option("--seed", type=int, help="Makes a sampled answer repeatable.")
def generate(
    prompt: str, max_tokens: int | None, temperature: float | None, seed: int | None
) -> None:
    """Answer one prompt in the terminal, on the same engine. A PROMPT of - reads stdin."""
    from launcher.api import Generator
    from launcher.cli.announce import announce
    from launcher.instances import hold_budget
    from launcher.ipc.parent import shun_pytorch

    data = sys.stdin.buffer.read() if prompt == "-" else os.fsencode(prompt)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        source = "The prompt on stdin" if prompt == "-" else "The prompt"
        offset = error.start + len(data) - len(error.object)  # utf-8-sig's offsets skip the BOM
        raise click.UsageError(
            f"{source} is not UTF-8 text: byte {offset + 1} is 0x{data[offset]:02x}. "
            "Convert it first, for example with iconv."
        ) from None
    if not text:
        raise click.UsageError("The prompt is empty.")
    shun_pytorch()
    plan = announce(one_model(gather_planner()))
    with hold_budget(plan):
        completion = Generator(plan).stream(
            text, max_tokens=max_tokens, temperature=temperature, seed=seed
        )
        for piece in completion:
            click.echo(piece, nl=False)
    click.echo()
