"""One request's way from its body to the engine and back."""
