import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from support import LOGISTIC

import mapml
from mapml import neighbors, plots

TRAIN = np.uint8([[[0, 0], [9, 9]], [[9, 9], [0, 0]], [[8, 9], [0, 0]]])
LABELS = np.array(["$low^$", "_high", "_high"])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def texts(ax):
    ax.figure.canvas.draw()  # which would raise if a label were read as a formula
    return [text.get_text().replace("\\", "") for text in ax.texts]


def test_confusion_and_reliability_show_the_metrics():
    votes, y = neighbors.classify(TRAIN, LABELS, TRAIN), ["$low^$", "_high", "new"]
    ax = plots.confusion(votes, y)
    assert_allclose(ax.images[0].get_array(), [[1, 0, 0], [0, 1, 0], [0, 1, 0]])
    assert texts(ax) == ["1"] * 3 and ax.get_title() == "accuracy 66.7%"
    ax = plots.reliability({"_$a^$": votes}, LABELS[[0, 0, 1]])
    assert_allclose(ax.lines[-1].get_xydata(), [[1, 2 / 3]])
    assert not texts(ax) and ax.get_legend().get_texts()[0].get_text().endswith("error 0.333")


def test_a_template_is_high_where_its_class_is_bright():
    fit = mapml.fit_map(LOGISTIC.replace(prior={"coef": dist.Normal(0, 1)}), TRAIN, LABELS)
    ax = plots.templates(fit, (2, 2))
    assert (ax.images[0].get_array() > 0.5).tolist() == [[True, True], [False, False]]
    assert texts(ax) == ["_high against $low^$"]
    with pytest.raises(mapml.InputError, match="4 entries"):
        plots.templates(fit, (3, 3))


def test_a_grid_puts_each_query_before_its_neighbours():
    indices = neighbors.search(TRAIN, TRAIN[2:], 3)[1]
    ax = plots.neighbors(TRAIN, TRAIN[2:], indices, labels=LABELS, truth=LABELS[2:])
    assert_allclose([image.get_array() for image in ax.images], TRAIN[[2, 2, 1, 0]] / 9)
    assert texts(ax) == ["_high"] * 3 + ["$low^$"]
    assert [text.get_color() == "C3" for text in ax.texts] == [False, False, False, True]
    with pytest.raises(mapml.InputError, match="height, width"):
        plots.neighbors(TRAIN.reshape(3, 4), TRAIN[2:].reshape(1, 4), indices)
