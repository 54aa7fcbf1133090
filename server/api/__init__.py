"""One file for each protocol: its body becomes a conversation, and events become its answer."""
