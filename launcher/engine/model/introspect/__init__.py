"""Learning how a model uses its caches, from a lazy run that computes nothing."""
