"""Recurrent state returns to the last accepted token, without a second pass of the model."""

import pytest

from tests.support.rollback import MODELS, STOCK, worst_error


@pytest.mark.parametrize("name", MODELS)
def test_on_stock_operations(tiny, tmp_path, name):
    assert worst_error(tiny, tmp_path, name, "float32", STOCK) < 1e-3
