"""Where this copy of the project is."""

from pathlib import Path

INSTALL_ROOT = Path(__file__).resolve().parent.parent  # holds launcher/, server/ and profiles/
