"""Targets far from zero in single precision: their level is taken out before the cast and put back in the result."""

import dataclasses

import numpy as np

from mapml.arrays import Array, Params, as_float, is_traced, working_dtype
from mapml.data import Data
from mapml.likelihoods import LocationScale
from mapml.model import Model
from mapml.objective.design import centred, middle
from mapml.objective.matching import is_hierarchical
from mapml.objective.parts import has_intercept, linear_terms
from mapml.passes import deviation, sampled
from mapml.results.form import Form

_FAR = 100  # standard deviations, which cost two of seven digits


def taken_out(model: Model, data: Data) -> tuple[Data, Array | None]:
    """Only a free intercept with a flat prior can absorb the level and leave the model as it was."""
    if working_dtype() != np.float32 or is_traced(data) or not (linear_terms(model) and has_intercept(model)):
        return data, None
    is_named = any("intercept" in given for given in (model.prior, model.init, model.constraints, model.fixed))
    if is_named or any(map(is_hierarchical, model.prior.values())) or not isinstance(model.likelihood, LocationScale):
        return data, None
    y, weights = sampled((data.y, data.weights), 2048)
    level = middle(y, weights)
    if not np.any(abs(level) > _FAR * deviation(y, level, weights)):
        return data, None
    return data._replace(y=centred(data.y, level)), level


def put_back(params: Params, form: Form, level: Array | None) -> tuple[Params, Form]:
    """The intercept becomes float64, since float32 could not hold it."""
    if level is None:
        return params, form
    affine = dataclasses.replace(form.affine, level=as_float(form.affine.level) + level)
    return params | {"intercept": as_float(as_float(params["intercept"]) + level)}, dataclasses.replace(
        form, affine=affine
    )
