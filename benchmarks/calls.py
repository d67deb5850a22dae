"""Workloads for the public calls that have no file of their own. Data are simulated unless a name says whose they are.

Calls on a result fit it on first use, which is outside the warm timings but inside the first call.
"""

import contextlib
import functools
import io
import pickle
import tempfile
from pathlib import Path

import cv2
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import scipy.special
import scipy.stats
import statsmodels.api as sm
from harness import Workload
from sklearn import datasets, linear_model, metrics, mixture, model_selection, neighbors
from statsmodels.miscmodels.tmodel import TLinearModel

import mapml
from mapml import functions, likelihoods, vision

UNIT_PRIOR = {"coef": dist.Normal(0, 1)}
LINE = mapml.Model(functions.linear(), likelihoods.gaussian())
LOGISTIC = mapml.Model(functions.linear(), likelihoods.bernoulli())


def agreeing(name, data, ours, peers, tolerance):
    """A workload whose objective is the largest difference from the first peer's answer."""

    def distance(answer, *arrays):
        return np.max(abs(np.asarray(answer) - next(iter(peers.values()))(*arrays)))

    return Workload(f"call: {name}", data, {"mapml": ours, **peers}, distance, tolerance)


def once(function):
    kept = []

    def first_result(*arrays):
        if not kept:
            kept.append(function(*arrays))
        return kept[0]

    return first_result


def regression(rows, columns, noise="normal"):
    def data(random):
        x = random.normal(size=(rows, columns)) + random.normal(size=(rows, 1))
        signal = x @ random.normal(size=columns) / np.sqrt(columns)
        if noise == "classes":
            return x, (signal + random.logistic(size=rows) > 0).astype(float)
        return x, signal + (random.standard_t(3, rows) if noise == "heavy" else random.normal(size=rows))

    return data


def diabetes(random):
    return datasets.load_diabetes(return_X_y=True)


def doctor_visits(random):
    table = sm.datasets.randhie.load_pandas()
    return table.exog.to_numpy(float), table.endog.to_numpy(float)


def with_ones(x):
    return np.column_stack([x, np.ones(len(x))])


def with_errors(name, data, likelihood, peers, tolerance=1e-5):
    model = mapml.Model(functions.linear(), likelihood)

    def ours(x, y):
        fit = mapml.fit_ml(model, x, y)
        return fit.params["coef"], fit.std_errors["coef"]

    def theirs(make, x, y):
        fitted = make(y, with_ones(x))
        return np.array([fitted.params, fitted.bse])[:, : x.shape[1]]

    peers = {f"statsmodels {peer}": functools.partial(theirs, make) for peer, make in peers.items()}
    return agreeing(f"fit_ml with errors, {name}", data, ours, peers, tolerance)


def by_student_t(y, table):
    with contextlib.redirect_stdout(io.StringIO()):  # it announces itself
        model = TLinearModel(y, table, fix_df=4)
    return model.fit(model.start_params, method="newton", disp=False)


def laplace(rows, columns):
    def ours(x, y):
        return mapml.fit_laplace(LOGISTIC, x, y).std["coef"]

    def theirs(x, y):
        fitted = sm.Logit(y, with_ones(x)).fit(disp=False)
        return np.random.default_rng(0).multivariate_normal(fitted.params, fitted.cov_params(), 1000).std(axis=0)[:-1]

    peers = {"statsmodels Logit and draws (no check of them)": theirs}
    return agreeing(f"fit_laplace, {rows:,} x {columns}", regression(rows, columns, "classes"), ours, peers, 0.01)


def intervals(estimator, rows):
    """statsmodels' are in closed form and count the parameters' errors, as only a posterior's do."""
    x, y = regression(3_000, 8)(np.random.default_rng(11))
    fit, fitted = once(lambda: estimator(LINE, x, y)), once(lambda: sm.OLS(y, with_ones(x)).fit())
    return agreeing(
        f"intervals from {estimator.__name__}, {rows:,} rows",
        lambda random: regression(rows, 8)(random)[:1],
        lambda new: mapml.predict(fit(), new).interval(0.9),
        {"statsmodels get_prediction": lambda new: fitted().get_prediction(with_ones(new)).conf_int(True, 0.1).T},
        0.1,
    )


def posterior_probabilities(rows, columns):
    posterior = once(functools.partial(mapml.fit_laplace, LOGISTIC))

    def by_hand(x, y):
        draws = posterior(x, y).draws
        return scipy.special.expit(x @ draws["coef"][0].T + draws["intercept"]).mean(axis=1)

    return agreeing(
        f"probabilities over 1,000 draws, {rows:,} x {columns}",
        regression(rows, columns, "classes"),
        lambda x, y: mapml.predict(posterior(x, y), x).mean,
        {"NumPy": by_hand},
        1e-9,
    )


def comparison():
    prior = {"coef": dist.Normal(0, 500), "intercept": dist.Normal(0, 500), "sigma": dist.HalfNormal(100)}

    def model(x, y):
        coef = numpyro.sample("coef", prior["coef"].expand(x.shape[1:]))
        intercept, sigma = (numpyro.sample(name, prior[name]) for name in ("intercept", "sigma"))
        numpyro.sample("y", dist.Normal(x @ coef + intercept, sigma), obs=y)

    def ours(x, y):
        return mapml.compare(LINE.replace(prior=prior), x, y).results["nuts"].mean["sigma"]

    def theirs(x, y):
        options = {"num_warmup": 500, "num_samples": 1000, "num_chains": 4, "chain_method": "vectorized"}
        chains = numpyro.infer.MCMC(numpyro.infer.NUTS(model, dense_mass=True), progress_bar=False, **options)
        chains.run(jax.random.key(0), x, y)
        return float(chains.get_samples()["sigma"].mean())

    name, peer = "call: compare, diabetes", "NumPyro MCMC (NUTS alone; it compiles on every run)"

    def distance(answer, x, y):
        return abs(answer - np.sqrt(sm.OLS(y, with_ones(x)).fit().scale))

    return Workload(name, diabetes, {"mapml": ours, peer: theirs}, distance, 0.5, slow=(peer,))


def folds(rows, columns):
    labels = np.arange(rows) % 10

    def theirs(x, y):
        estimator = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-8)
        splits = model_selection.PredefinedSplit(labels)
        return model_selection.cross_val_score(estimator, x, y, cv=splits, scoring="neg_log_loss").mean()

    return agreeing(
        f"cross_validate, 10 folds, {rows:,} x {columns}",
        regression(rows, columns, "classes"),
        lambda x, y: mapml.cross_validate(LOGISTIC.replace(prior=UNIT_PRIOR), x, y, labels).mean["model"],
        {"scikit-learn cross_val_score": theirs},
        1e-6,
    )


def tuned_by_evidence():
    """The answer is the log of the scale."""
    return agreeing(
        "tune_prior by evidence, diabetes",
        diabetes,
        lambda x, y: np.log(mapml.tune_prior(LINE.replace(prior=UNIT_PRIOR), x, y, "coef").prior["coef"].scale),
        {"scikit-learn BayesianRidge": lambda x, y: -np.log(linear_model.BayesianRidge().fit(x, y).lambda_) / 2},
        0.02,
    )


def tuned_by_folds(rows, columns):
    model = mapml.Model(functions.linear(), likelihoods.gaussian(1), {"coef": dist.Laplace(0, 1)})
    labels = np.arange(rows) % 5
    splits = model_selection.PredefinedSplit(labels)

    def data(random):
        x = regression(rows, columns)(random)[0]
        return x, x[:, :5].sum(axis=1) + random.normal(size=rows)

    def ours(x, y):
        return 1 / (0.8 * rows * mapml.tune_prior(model, x, y, "coef", "cv", folds=labels).prior["coef"].scale)

    def objective(penalty, x, y):
        return np.sum((y - model_selection.cross_val_predict(linear_model.Lasso(penalty), x, y, cv=splits)) ** 2) / 2

    contestants = {"mapml": ours, "scikit-learn LassoCV": lambda x, y: linear_model.LassoCV(cv=splits).fit(x, y).alpha_}
    return Workload(f"call: tune_prior by folds, lasso {rows:,} x {columns}", data, contestants, objective, 0.5)


def refits(name, data, model, draws, peer, fit):
    """The answer is the log of each coefficient's spread."""

    def loop(x, y):
        resamplings = (np.random.default_rng(seed).integers(len(y), size=len(y)) for seed in range(draws))
        return np.log(np.std([fit(x[rows], y[rows]) for rows in resamplings], axis=0))

    def ours(x, y):
        return np.log(mapml.bootstrap(model, x, y, draws=draws).std["coef"])

    return agreeing(f"bootstrap, {draws:,} draws, {name}", data, ours, {peer: loop}, 4 / np.sqrt(draws))


def by_lstsq(x, y):
    return np.linalg.lstsq(with_ones(x), y)[0][:-1]


def by_newton(x, y):
    return linear_model.LogisticRegression(alpha=0, solver="newton-cholesky").fit(x, y).coef_[0]


def clusters(rows):
    model = mapml.Model(functions.polynomial(0), likelihoods.gaussian_mixture(3))
    theirs = mixture.GaussianMixture(3, tol=1e-4 / rows, max_iter=1000, random_state=0)
    contestants = {
        "mapml": lambda y: mapml.fit_ml(model, np.zeros(rows), y).log_likelihood,
        "scikit-learn GaussianMixture (no errors)": lambda y: rows * theirs.fit(y[:, None]).lower_bound_,
    }

    def data(random):
        return (random.normal(*random.choice([[-3, 1], [0, 0.5], [4, 1.5]], rows, p=[0.3, 0.2, 0.5]).T),)

    return Workload(f"call: mixture of 3, {rows:,} rows", data, contestants, lambda answer, y: -answer, 1e-3)


def votes(name, data):
    """Every fifth row is a query, and the answer is their mean share of votes for the right class."""

    def share(probabilities):
        def run(x, y):
            is_query = np.arange(len(y)) % 5 == 0
            probs = probabilities(x[~is_query], y[~is_query], x[is_query])
            return probs[np.arange(len(probs)), y[is_query].astype(int)].mean()

        return run

    ours = share(lambda x, y, new: mapml.neighbors.classify(x, y, new, k=5).probs)
    theirs = share(lambda x, y, new: neighbors.KNeighborsClassifier(5, n_jobs=-1).fit(x, y).predict_proba(new))
    return agreeing(f"neighbors.classify, {name}", data, ours, {"scikit-learn": theirs}, 0.005)


def densities(rows, columns):
    params, data = {"coef": np.full(columns, 0.1), "intercept": 0.5, "sigma": 2.0}, regression(rows, columns)
    yield agreeing(
        f"log_likelihood, {rows:,} x {columns}",
        data,
        lambda x, y: mapml.log_likelihood(LINE, params, x, y) / rows,
        {"SciPy": lambda x, y: scipy.stats.norm.logpdf(y, x @ params["coef"] + 0.5, 2).mean()},
        1e-12,
    )
    yield agreeing(
        f"simulate, {rows:,} x {columns}",
        data,
        lambda x, y: mapml.simulate(LINE, params, x, 0).mean(),
        {"SciPy": lambda x, y: scipy.stats.norm.rvs(x @ params["coef"] + 0.5, 2, random_state=0).mean()},
        12 / np.sqrt(rows),
    )


def exports():
    posterior, folder = once(functools.partial(mapml.fit_laplace, LINE)), tempfile.TemporaryDirectory()

    def saved(x, y):
        mapml.save(posterior(x, y), path := Path(folder.name) / "result.mapml")
        return mapml.load(path).draws["coef"]

    def pickled(x, y):
        (path := Path(folder.name) / "result.pickle").write_bytes(pickle.dumps(posterior(x, y)))
        return pickle.loads(path.read_bytes()).draws["coef"]

    def by_hand(x, y):
        import arviz

        draws = posterior(x, y).draws
        cells = scipy.stats.norm.logpdf(
            y, draws["coef"] @ x.T + draws["intercept"][..., None], draws["sigma"][..., None]
        )
        groups = {"posterior": draws, "log_likelihood": {"y": cells}, "observed_data": {"y": y}}
        return arviz.from_dict(groups).log_likelihood["y"].values

    def exported(x, y):
        return mapml.interop.to_arviz(posterior(x, y), x, y).log_likelihood["y"].values

    yield agreeing("save and load a posterior, diabetes", diabetes, saved, {"pickle (no checks)": pickled}, 0)
    yield agreeing("to_arviz, diabetes", diabetes, exported, {"SciPy and arviz.from_dict": by_hand}, 1e-9)


def scores(rows, classes):
    def data(random):
        return random.integers(classes, size=(2, rows)), random.dirichlet(np.ones(classes), rows)

    def three(cross_entropy, confusion_matrix, squared_error):
        return lambda y, probs: np.append(confusion_matrix(*y), [cross_entropy(y[0], probs), squared_error(*y)])

    ours = three(mapml.metrics.cross_entropy, mapml.metrics.confusion_matrix, mapml.metrics.squared_error)
    theirs = three(metrics.log_loss, metrics.confusion_matrix, metrics.mean_squared_error)
    return agreeing(f"three metrics, {rows:,} x {classes}", data, ours, {"scikit-learn": theirs}, 1e-9)


def projection(count):
    pose = np.array([0.2, -0.1, 0.4]), np.array([0.1, 0, 5])
    camera = np.array([[700.0, 0, 320], [0, 710, 240], [0, 0, 1]]), np.array([-0.2, 0.05, 1e-3, 0, 0])
    return agreeing(
        f"vision.project, {count:,} points",
        lambda random: (random.uniform(-1, 1, (count, 3)),),
        lambda points: vision.project(points, *pose, camera),
        {"cv2.projectPoints (with its Jacobian)": lambda points: cv2.projectPoints(points, *pose, *camera)[0][:, 0]},
        1e-9,
    )


OLS = {"OLS": lambda y, table: sm.OLS(y, table).fit()}
POISSON = {"Poisson": lambda y, table: sm.Poisson(y, table).fit(disp=False)}
WORKLOADS = [
    with_errors("diabetes", diabetes, likelihoods.gaussian(), OLS),
    with_errors("150,000 x 40", regression(150_000, 40), likelihoods.gaussian(), OLS),
    with_errors("Poisson, RAND doctor visits", doctor_visits, likelihoods.poisson(), POISSON),
    with_errors(
        "Student t, 3,000 x 6", regression(3_000, 6, "heavy"), likelihoods.student_t(4), {"TLinearModel": by_student_t}
    ),
    laplace(4_000, 12),
    intervals(mapml.fit_ml, 100_000),
    intervals(mapml.fit_laplace, 1_000),
    posterior_probabilities(4_000, 12),
    comparison(),
    folds(4_000, 12),
    tuned_by_evidence(),
    tuned_by_folds(1_500, 60),
    refits("diabetes", diabetes, LINE, 1_000, "lstsq loop", by_lstsq),
    refits("logistic 4,000 x 12", regression(4_000, 12, "classes"), LOGISTIC, 200, "scikit-learn loop", by_newton),
    clusters(5_000),
    votes("digits", lambda random: datasets.load_digits(return_X_y=True)),
    votes("40,000 x 6", regression(40_000, 6, "classes")),
    *densities(10_000, 10),
    *exports(),
    scores(200_000, 10),
    projection(54),
    projection(200_000),
]
