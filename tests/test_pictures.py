"""The examples' loader of image sets."""

import gzip
import runpy

import numpy as np
import pytest
from support import ROOT

load = runpy.run_path(str(ROOT / "examples" / "pictures.py"))["load"]
IMAGES, LABELS = np.arange(60, dtype=np.uint8).reshape(5, 3, 4), np.uint8([7, 3, 3, 7, 7])


def test_an_idx_folder(tmp_path):
    for name, values in [("images-idx3", IMAGES), ("labels-idx1", LABELS)]:
        content = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes() + values.tobytes()
        for part in ("train", "t10k"):
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    found = load(tmp_path)
    assert (found.x_test == IMAGES).all() and [found.names[i] for i in found.y_train] == list("73377")
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(content[:-1]))
    with pytest.raises(SystemExit, match="t10k-labels"):
        load(tmp_path)


def test_an_npz_file(tmp_path):
    np.savez(path := tmp_path / "set.npz", x=IMAGES[..., None], y=LABELS[:, None])
    assert (load(path).x_test == IMAGES[4:]).all()
    for arrays, cause in [
        ({"images": IMAGES}, "needs x and y"),
        ({"x": IMAGES / 255, "y": LABELS}, "uint8"),
        ({"x": IMAGES, "y": LABELS[1:]}, "one label each"),
        ({"x": IMAGES, "y": LABELS, "class_names": ["a", "b"]}, "positions"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(SystemExit, match=cause):
            load(path)
