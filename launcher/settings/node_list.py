"""Validate `cluster.nodes`, which has one table for each machine, in rank order."""

import re
from ipaddress import IPv4Address
from typing import Annotated, Any, Required

from pydantic import AfterValidator, ConfigDict, ValidationError, WrapValidator, with_config
from typing_extensions import TypedDict  # pydantic requires this one before Python 3.12

from launcher.errors import did_you_mean
from launcher.settings.value_types import Expects, Gibibytes, Text

MAX_NODES = 32


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host, int(port)


def _parse_address(text: str) -> str:
    """Validate and normalise HOST:PORT. IPv6 is refused, since MLX's sockets are IPv4."""
    label = r"[a-z0-9][a-z0-9-]{0,62}"
    match = re.fullmatch(rf"((?:{label}\.)*{label}):([0-9]{{1,5}})", text.strip().lower())
    if not match or match[1] == "0.0.0.0" or not 0 < int(match[2]) < 65536:
        raise ValueError("it is not an IPv4 address or a host name with a port")
    if re.fullmatch(r"[0-9.]+", match[1]):
        IPv4Address(match[1])  # be strict: the resolver reads 10.1 as 10.0.0.1, and 010 as 8
    return f"{match[1]}:{int(match[2])}"


@with_config(ConfigDict(extra="forbid"))
class Node(TypedDict, total=False):
    """One machine of a cluster."""

    address: Required[Annotated[str, AfterValidator(_parse_address)]]
    profile: Text
    budget_gib: Gibibytes
    devices: list[str]


def _parse_nodes(raw: Any, validate: Any) -> tuple[Node, ...]:
    """Validate a list of node tables or addresses, or a string of comma-separated addresses."""
    if isinstance(raw, str):
        raw = raw.replace(",", " ").split()
    if not isinstance(raw, list | tuple) or len(raw) == 1 or len(raw) > MAX_NODES:
        raise ValueError(f"a cluster is a list of 2 to {MAX_NODES} nodes")
    try:
        nodes = validate([_node_table(node) for node in raw])
    except ValidationError as error:
        fault = error.errors()[0]
        rank = fault["loc"][0]
        key = str(fault["loc"][1])[:40]
        cause = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            cause = f"unknown key.{did_you_mean(key, Node.__annotations__)}".rstrip(".?")
        raise ValueError(f"{key} of rank {rank}: {cause}") from None
    if len({node["address"] for node in nodes}) < len(nodes):
        raise ValueError("two nodes have the same address")
    return tuple(nodes)


def _node_table(node: Any) -> dict[str, Any]:
    """Return a node as a table with normalised keys. A bare value is the node's address."""
    pairs = node.items() if isinstance(node, dict) else [("address", node)]
    return {str(key).strip().lower().replace("-", "_"): value for key, value in pairs}


Nodes = Annotated[
    tuple[Node, ...],
    WrapValidator(_parse_nodes),
    Expects("HOST:PORT,...", 'a [[cluster.nodes]] for each, with address = "10.0.0.1:7100"'),
]
