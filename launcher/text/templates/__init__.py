"""Writing a conversation as the text of a prompt, with the chat template."""
