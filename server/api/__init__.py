"""The HTTP protocols. Each parses its request body into a prompt and writes its own response."""
