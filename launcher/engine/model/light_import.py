"""Import mlx-lm's model code without its tokenizers, downloads and training.

This depends on which of its modules import which. tests/engine/test_start.py fails if that changes.
"""

from importlib import import_module

from launcher.ipc.lazy_imports import defer_package, deferred_functions


def import_models_only() -> None:
    """Import the modules of mlx-lm that build a model, and leave out transformers.

    transformers is more than half of an engine's import time, and a third of its process's memory.
    Call this first, and only in our own child processes: it leaves deferred functions in mlx-lm.
    """
    defer_package("mlx_lm")
    defer_package("mlx_lm.tuner")
    with deferred_functions("mlx_lm.tokenizer_utils", "mlx_lm.cli_ui", "huggingface_hub"):
        import_module("mlx_lm.utils")
        import_module("mlx_lm.tuner.utils")
