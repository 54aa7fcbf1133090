"""Rendering a conversation as the text of a prompt, with the model's chat template."""
