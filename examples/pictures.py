"""Image sets for the examples and benchmarks: small real ones from package data, larger ones from a path."""

import gzip
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # where Debian's dataset-fashion-mnist puts it

_IDX_FILES = ["train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"]
_UNREADABLE = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error)


class Pictures(NamedTuple):
    """Images are uint8, (N, H, W) or (N, H, W, 3). Labels are positions in `names`."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    names: list[str]
    source: str


def load(path=None):
    """A folder of IDX files, an .npz file, or without a path scikit-learn's digits."""
    if path is None:
        return digits()
    path = Path(path)
    return _idx_folder(path) if path.is_dir() else _npz(path)


def digits():
    """1,797 handwritten digits of 8x8 pixels (Alpaydin and Kaynak). The last fifth is the test set."""
    from sklearn.datasets import load_digits

    data = load_digits()
    images = np.round(data.images * 255 / 16).astype(np.uint8)
    return _checked("scikit-learn's digits", *_split(images, data.target))


def photos():
    """scikit-learn's two RGB photos of 427x640 pixels (danielbuechele and vultilion, CC BY 2.0), by name."""
    from sklearn.datasets import load_sample_image

    return {name: load_sample_image(f"{name}.jpg") for name in ("china", "flower")}


def photo_tiles(size=16):
    """Two classes of RGB pictures: tiles of the two photos, shuffled. No two share a pixel."""
    by_name, tiles = photos(), []
    for photo in by_name.values():
        windows = np.lib.stride_tricks.sliding_window_view(photo, (size, size, 3))
        tiles.append(windows[::size, ::size].reshape(-1, size, size, 3))
    labels = np.repeat(range(len(tiles)), [len(group) for group in tiles])
    order = np.random.default_rng(0).permutation(len(labels))
    return _checked("tiles of scikit-learn's photos", *_split(np.concatenate(tiles)[order], labels[order]), by_name)


def _split(images, labels):
    cut = len(images) * 4 // 5
    return images[:cut], labels[:cut], images[cut:], labels[cut:]


def _npz(path):
    try:
        with np.lib.npyio.NpzFile(path) as archive:
            arrays = dict(archive)
    except _UNREADABLE as error:
        raise SystemExit(f"Cannot read {path} as an .npz file or a folder of IDX files: {error}") from None
    if set(keys := ["x_train", "y_train", "x_test", "y_test"]) <= set(arrays):
        parts = [arrays[key] for key in keys]
    elif {"x", "y"} <= set(arrays):
        parts = _split(*_pair(path, arrays["x"], arrays["y"]))
    else:
        raise SystemExit(f"{path} holds {list(arrays)}, but needs x and y, or {', '.join(keys)}.")
    return _checked(path, *parts, arrays.get("class_names"))


def _idx_folder(folder):
    if missing := [f"{name}.gz" for name in _IDX_FILES if not (folder / f"{name}.gz").is_file()]:
        raise SystemExit(f"{folder} lacks {', '.join(missing)}. Keep the files gzipped, as MNIST distributes them.")
    return _checked(folder, *(_idx(folder / f"{name}.gz") for name in _IDX_FILES))


def _idx(path):
    try:
        content = bytearray(gzip.decompress(path.read_bytes()))
        if len(content) < 4 or content[:3] != b"\0\0\x08":
            raise ValueError("its header is not that of unsigned bytes")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except _UNREADABLE as error:
        raise SystemExit(f"Cannot read {path} as a gzipped IDX file: {error}") from None


def _pair(source, images, labels):
    images = images[..., 0] if images.ndim == 4 and images.shape[3] == 1 else images
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if images.ndim < 3 or images.shape[3:] not in ((), (3,)) or not images.size:
        raise SystemExit(f"{source}: images must be (N, H, W) or (N, H, W, 3), and not empty, but are {images.shape}.")
    if images.dtype != np.uint8:
        raise SystemExit(f"{source}: images must be uint8, from 0 to 255, but are {images.dtype}.")
    if labels.shape != (len(images),):
        raise SystemExit(f"{source}: {len(images)} images need one label each, but the labels are {labels.shape}.")
    if (labels != labels).any():
        raise SystemExit(f"{source}: label {np.argmax(labels != labels)} is NaN.")
    return images, labels


def _checked(source, x_train, y_train, x_test, y_test, names=None):
    (x_train, y_train), (x_test, y_test) = _pair(source, x_train, y_train), _pair(source, x_test, y_test)
    if x_train.shape[1:] != x_test.shape[1:]:
        raise SystemExit(f"{source}: training images are {x_train.shape[1:]} but test images {x_test.shape[1:]}.")
    found, labels = np.unique(np.concatenate([y_train, y_test]), return_inverse=True)
    if names is not None:
        if found.dtype.kind not in "iu" or found[0] < 0 or found[-1] >= len(names):
            raise SystemExit(f"{source}: labels must be positions in its {len(names)} class_names, counted from 0.")
        found = np.array(list(names))[found]
    return Pictures(x_train, labels[: len(y_train)], x_test, labels[len(y_train) :], [*map(str, found)], str(source))
