import pickle

import numpy as np
from numpy.testing import assert_allclose
from support import LINE, X, Y

from mapml import fit_ml, predict


def test_the_table_shows_estimates_errors_and_intervals():
    lines = str(fit_ml(LINE, {"hours": X}, Y)).splitlines()
    assert lines[0].startswith("ML fit: CONVERGED")
    assert lines[2].split() == ["coef[hours]", "0.8", "0.346", "-0.30243", "1.9024"]


def test_the_table_shows_as_many_digits_as_the_error_warrants():
    assert "1000001.4 " in str(fit_ml(LINE, X, Y + 1e6))


def test_names_stay_text_in_html():
    page = fit_ml(LINE, {"<script>a</script>": X}, Y)._repr_html_()
    assert "<script>" not in page
    assert "coef[&lt;script&gt;" in page


def test_a_long_table_is_cut_short():
    random = np.random.default_rng(0)
    assert "(23 more)" in str(fit_ml(LINE, random.normal(size=(99, 60)), random.normal(size=99)))


def test_errors_can_be_left_out():
    fit = fit_ml(LINE, X, Y, std_errors=False)
    assert fit.std_errors is fit.covariance is None
    assert "std error" not in str(fit)


def test_a_fit_can_cross_to_another_process():
    assert_allclose(predict(pickle.loads(pickle.dumps(fit_ml(LINE, X, Y))), [5]).mean, 5.4)


def test_a_progress_bar_only_when_asked_for(capsys):
    fit_ml(LINE, X, Y)
    assert not capsys.readouterr().err
    fit_ml(LINE, X, Y, progress=True)
    assert "fitting" in capsys.readouterr().err
