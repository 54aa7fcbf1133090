"""The one kind of warning that `launch check` treats differently from the others."""


class ModelWarning(str):
    """A warning that a model could not be sized exactly, or that it would not start.

    `launch check --strict` reports it as an error. Everywhere else it is an ordinary string.
    """
