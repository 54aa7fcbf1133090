"""Turn logits into tokens: sampling, grammar masks and log-probabilities."""
