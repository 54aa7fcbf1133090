"""Print how several models share one budget."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.text import Text

from launcher.cli.render import console, print_table
from launcher.settings.sizes import format_size


def print_sharing(document: dict[str, Any]) -> None:
    """Print how several models share the budget, and which can be loaded together."""
    sharing = document["sharing"]
    models = document["models"]
    verdict = Text("fit", "green") if sharing["fits"] else Text("do not fit", "red")
    groups = f". Loaded at once: {describe_groups(sharing['together'])}."
    console().print(Text("The models ", "bold") + verdict + groups, soft_wrap=True)
    print()

    def row(name: str, model: dict[str, Any]) -> tuple[str, ...]:
        companions = {
            companion for group in sharing["together"] if name in group for companion in group
        }
        timeout = model["idle_timeout"]
        idle = f"until needed, or idle for {timeout:g} s" if timeout else "until its room is needed"
        return (
            f"{name} (default)" if model["default"] else name,
            format_size(model["share_bytes"]),
            format_size(model["max_loan_bytes"]) if model["max_loan_bytes"] else "-",
            f"{model['max_context']:,}" if model["fits"] else "-",
            "pinned" if model["pinned"] else idle,
            ", ".join(
                companion for companion in models if companion in companions and companion != name
            )
            or "none",
        )

    rows = [row(name, model) for name, model in models.items()]
    rows += [
        (line["name"], format_size(line["bytes"]), "", "", "", "") for line in sharing["ledger"]
    ]
    print_table(["Model", "Share", "May borrow", "Context", "Stays", "Fits with"], rows, [1, 2, 3])
    print()
    console().print("A share is guaranteed. A prompt cache borrows what no loaded model holds.")
    for name, model in models.items():
        if model["aliases"]:
            console().print(
                f"{name} also answers to {', '.join(model['aliases'])}.", soft_wrap=True
            )
    print()


def describe_groups(together: Iterable[Sequence[str]]) -> str:
    return ", or ".join(" + ".join(group) for group in together) or "none"
