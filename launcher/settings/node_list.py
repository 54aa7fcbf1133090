"""The value of `cluster.nodes`: a table for each machine, in the order of their ranks."""

import re
from ipaddress import IPv4Address
from typing import Annotated, Any, Required

from pydantic import AfterValidator, ConfigDict, ValidationError, WrapValidator, with_config
from typing_extensions import TypedDict  # pydantic takes no other before Python 3.12

from launcher.errors import did_you_mean
from launcher.settings.value_types import Expects, Gibibytes, Text

MAX_NODES = 32


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host, int(port)


def _address(text: str) -> str:
    """MLX's sockets are IPv4."""
    label = r"[a-z0-9][a-z0-9-]{0,62}"
    found = re.fullmatch(rf"((?:{label}\.)*{label}):([0-9]{{1,5}})", text.strip().lower())
    if not found or found[1] == "0.0.0.0" or not 0 < int(found[2]) < 65536:
        raise ValueError("it is not an IPv4 address or a host name with a port")
    if re.fullmatch(r"[0-9.]+", found[1]):
        IPv4Address(found[1])  # the system would take 10.1 for 10.0.0.1, and 010 for 8
    return f"{found[1]}:{int(found[2])}"


@with_config(ConfigDict(extra="forbid"))
class Node(TypedDict, total=False):
    """One machine of a cluster."""

    address: Required[Annotated[str, AfterValidator(_address)]]
    profile: Text
    budget_gib: Gibibytes
    devices: list[str]


def _nodes(given: Any, validate: Any) -> tuple[Node, ...]:
    if isinstance(given, str):
        given = given.replace(",", " ").split()
    if not isinstance(given, list | tuple) or len(given) == 1 or len(given) > MAX_NODES:
        raise ValueError(f"a cluster is a list of 2 to {MAX_NODES} nodes")
    try:
        nodes = validate([_table(each) for each in given])
    except ValidationError as error:
        fault = error.errors()[0]
        rank, key = fault["loc"][0], str(fault["loc"][1])[:40]
        cause = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            cause = f"unknown key.{did_you_mean(key, Node.__annotations__)}".rstrip(".?")
        raise ValueError(f"{key} of rank {rank}: {cause}") from None
    if len({node["address"] for node in nodes}) < len(nodes):
        raise ValueError("two nodes have the same address")
    return tuple(nodes)


def _table(node: Any) -> dict[str, Any]:
    pairs = node.items() if isinstance(node, dict) else [("address", node)]
    return {str(key).strip().lower().replace("-", "_"): value for key, value in pairs}


Nodes = Annotated[
    tuple[Node, ...],
    WrapValidator(_nodes),
    Expects("HOST:PORT,...", 'a [[cluster.nodes]] for each, with address = "10.0.0.1:7100"'),
]
