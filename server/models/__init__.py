"""The served models: their engines, and which of them are loaded."""
