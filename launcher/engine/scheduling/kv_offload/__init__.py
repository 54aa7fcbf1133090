"""The prompt cache on disk: blocks are written in the background and restored on demand."""
