"""Rules that limit which token a sequence may sample next, such as a thinking budget."""
