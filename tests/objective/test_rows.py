import jax
import numpy as np
import pytest

from mapml.arrays import precision
from mapml.objective.rows import Block, lay_out

total = jax.jit(lambda rows: rows.total(lambda block: (block.weights * block.y) @ block.x.astype(float)))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("count", [768 * 1024, 768 * 1024 + 1, 770_001])
def test_every_row_is_read_once_at_any_alignment(dtype, count):
    random = np.random.default_rng(0)
    cells, y = random.integers(0, 200, 3 * count + 64).astype(dtype), random.integers(1, 9, count).astype(float)
    for offset in (0, 1, 5, 6, 12, 48):
        x = cells[offset : offset + 3 * count].reshape(count, 3)
        with precision():
            np.testing.assert_array_equal(total(lay_out(Block(x, None, y, None), 4096)), y @ x)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator needs its own copy")
def test_a_large_array_is_not_copied():
    x = np.ones((400_000, 3))
    with precision():
        window = lay_out(Block(x, None, x[:, 0].copy(), None), 4096).columns.x
    assert np.shares_memory(np.asarray(window.cells), x)
