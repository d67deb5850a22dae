"""The records that a file may hold, and the classes that stand for them today.

The stored names are the format: files that use them must open in every later release. When a class changes, keep
them, and bridge the difference with a `renamed` field or with `make`. A new field needs a new format number.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mapml import functions, likelihoods, networks
from mapml.groups import Grouped
from mapml.mixtures import GaussianMixture
from mapml.model import Model
from mapml.neighbors.voting import Votes
from mapml.objective.design import Affine
from mapml.posterior.linearised import Linearised
from mapml.results.fit import Fit
from mapml.results.form import Form
from mapml.results.posterior import Posterior
from mapml.selection.comparison import Comparison, Score
from mapml.selection.resampling import Bootstrap
from mapml.selection.validation import Validation
from mapml.vision.calibration import Calibration
from mapml.vision.cameras import Viewpoint
from mapml.vision.poses import Alternative, Pose


class Record(NamedTuple):
    cls: type
    fields: Mapping[str, str]  # each stored name, and the attribute that holds it
    make: Callable[..., Any]  # takes the attributes by keyword


def _record(cls: type, same: str = "", *, make: Callable[..., Any] | None = None, **renamed: str) -> Record:
    return Record(cls, {name: name for name in same.split()} | renamed, make or cls)


def _network(cls: type) -> Callable[..., Any]:
    # The name of an activation is looked up in jax.nn, so it must be on the list.
    return lambda activation, **rest: cls(activation=networks.mlp(1, activation).activation, **rest)


def _form(model: Model, affine: Any, **rest: Any) -> Form:
    return Form(model, dataclasses.replace(affine, model=model) if isinstance(affine, Linearised) else affine, **rest)


# The form comes first, and in it the model: custom parts are found there before anything else refers to them.
_FIT = "form method status note params covariance variances bounds log_likelihood log_prior dof rank rows steps history"
_POSTERIOR = (
    "form method converged message draws undetermined ess tail_ess r_hat divergences gradients_per_draw pareto_k "
    "log_evidence sample_stats"
)
_LAYERS = "intercept hidden activation output_shape"

RECORDS = {
    "fit": _record(Fit, _FIT),
    "calibration": _record(Calibration, f"{_FIT} residuals pixels outliers camera_covariance image_size"),
    "pose": _record(Pose, f"{_FIT} alternatives"),
    "alternative": _record(Alternative, "rotation translation nats"),
    "posterior": _record(Posterior, _POSTERIOR),
    "bootstrap": _record(Bootstrap, f"{_POSTERIOR} status"),
    "comparison": _record(Comparison, "results messages scores seconds"),
    "score": _record(Score, "error log_density coverage"),
    "validation": _record(Validation, "log_density mean error converged behind best message"),
    "votes": _record(Votes, "labels probs classes distances indices"),
    "form": _record(Form, "model names target_shape row_shapes", predictor="affine", make=_form),
    "centred": _record(Affine, "terms centre slopes level"),
    "tangent": _record(
        Linearised,
        "mode tangents slopes level",
        likelihood_reads="by_draw",
        rowwise="is_rowwise",
        make=lambda **fields: Linearised(model=None, **fields),  # type: ignore[arg-type]
    ),
    "model": _record(Model, "function likelihood prior init constraints fixed rowwise"),
    "linear": _record(functions.Linear, "intercept columns coding standardize mean scale"),
    "polynomial": _record(functions.Polynomial, "intercept columns coding degree domain"),
    "basis": _record(functions.Basis, "intercept columns coding", features="expand"),
    "add": _record(functions.Sum, "intercept ready custom"),
    "grouped": _record(Grouped, "by local", function="of_row"),
    "mlp": _record(networks.Perceptron, f"{_LAYERS} columns coding", make=_network(networks.Perceptron)),
    "convnet": _record(networks.ConvNet, f"{_LAYERS} channels", make=_network(networks.ConvNet)),
    "known_camera": _record(Viewpoint, intrinsics="values"),
    "gaussian": _record(likelihoods.Gaussian, "sigma pooled"),
    "laplace": _record(likelihoods.Laplace, "sigma pooled"),
    "student_t": _record(likelihoods.StudentT, "sigma pooled df"),
    "heteroscedastic": _record(likelihoods.Heteroscedastic, "target_shape"),
    "poisson": _record(likelihoods.Poisson),
    "bernoulli": _record(likelihoods.Bernoulli, "classes"),
    "categorical": _record(likelihoods.Categorical, "classes"),
    "gaussian_mixture": _record(GaussianMixture, "components correlated event_shape centre spread"),
}
KINDS = {record.cls: kind for kind, record in RECORDS.items()}
SAVED = (Fit, Posterior, Comparison, Validation, Votes, Model)  # what may stand at the top of a file
