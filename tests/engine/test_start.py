"""What an engine's process imports, and what a reload takes over from an earlier engine."""

import subprocess
import sys

import pytest

from tests.support.commands import environment


@pytest.mark.e2e
def test_an_engine_imports_no_transformers_until_something_calls_for_it(tiny):
    script = f"""if True:
        import sys
        sys.modules["torch"] = None
        from launcher.engine.model.light_import import import_models_only
        import_models_only()
        import launcher.engine.core.startup
        from launcher.engine.sizing.measure import size_model
        assert not size_model("{tiny()}", [None], None, None, False)[0].unsupported_reason
        print(sorted({{"transformers", "huggingface_hub", "rich"}} & sys.modules.keys()))
        from mlx_lm import load
        print(type(load("{tiny()}")[1]).__name__)
    """
    output = subprocess.check_output([sys.executable, "-c", script], env=environment(), text=True)
    assert output.split() == ["[]", "TokenizerWrapper"]
