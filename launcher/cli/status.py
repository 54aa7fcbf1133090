"""`launch status`: query a running server."""

import json
import time
from contextlib import suppress
from typing import Any

import click

from launcher.cli.options import json_option
from launcher.cli.running import ClientCommand, find_server
from launcher.errors import LaunchError

_WATCH_SECONDS = 1


@click.command(cls=ClientCommand)
@click.option("--watch", is_flag=True, help="Show it anew every second, until Ctrl-C.")
@json_option
def status(watch: bool, as_json: bool) -> None:
    """Show a running server's models, memory and requests.

    The server's address and key come from the same settings as for `launch serve`. If they give no
    address, the server that you started is found.
    """
    from launcher.cli.status_view import print_status

    def show(document: dict[str, Any]) -> None:
        if as_json:
            click.echo(json.dumps(document, indent=None if watch else 2))
            return
        if watch:
            click.clear()
        print_status(document)

    server = find_server()
    show(server.document("status"))
    with suppress(KeyboardInterrupt):
        while watch:
            time.sleep(_WATCH_SECONDS)
            try:
                show(server.document("status"))
            except LaunchError as error:  # the server may be restarting
                click.echo(str(error), err=True)
