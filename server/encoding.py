"""JSON on the wire. It is ASCII, so no text can break a frame or an encoder."""

import json

from starlette.responses import Response


def json_response(body: object, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def event(body: object) -> str:
    return f"data: {json.dumps(body)}\n\n"
