"""Models that turn each text into one vector or one score, and keep no KV cache."""
