"""Find, download and inspect a model's files. No weights are loaded here."""

from launcher.checkpoint.files import Headers
from launcher.checkpoint.hub import (
    all_shards,
    describe,
    fetch,
    fetch_code,
    fetch_models,
    fingerprint,
    is_on_hub,
    location,
)
from launcher.checkpoint.local import Checkpoint
from launcher.checkpoint.text_files import read_json

__all__ = [
    "Checkpoint",
    "Headers",
    "all_shards",
    "describe",
    "fetch",
    "fetch_code",
    "fetch_models",
    "fingerprint",
    "is_on_hub",
    "location",
    "read_json",
]
