"""Find, download and inspect a model's files. No weights are loaded here."""

from launcher.checkpoint.files import Headers
from launcher.checkpoint.locate import Checkpoint, describe, fetch_code, fetch_models
from launcher.checkpoint.text_files import read_json

__all__ = ["Checkpoint", "Headers", "describe", "fetch_code", "fetch_models", "read_json"]
