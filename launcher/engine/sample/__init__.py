"""Choosing the next token: sampling, grammar masks and log-probabilities."""
