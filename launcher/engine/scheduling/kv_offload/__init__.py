"""The prompt cache's second tier: blocks in files, written behind and read back on demand."""
