"""mapml and its peers as samplers. Each takes (model, x, y) and returns `run(seed) -> draws by name`."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import nutpie
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS
from numpyro.infer.hmc import hmc
from numpyro.infer.util import initialize_model
from nutpie.compiled_pyfunc import from_pyfunc

import mapml

CHAINS, DRAWS = 4, 1000


def by_mapml(model, x, y):
    return lambda seed: mapml.sample_posterior(model, x, y, key=seed).draws


def as_numpyro(model, x, y):
    """The same density, as a NumPyro user would write it: on all rows, in the raw parameters."""
    shapes = {name: np.shape(value) for name, value in mapml.init_params(model, x, y).items()}

    def program():
        params = {}
        for name, shape in shapes.items():
            prior, constraint = model.prior.get(name), model.constraints.get(name)
            if prior is not None and constraint is None:
                params[name] = numpyro.sample(name, prior.expand(shape))
                continue
            default = dist.constraints.positive if name == "sigma" else dist.constraints.real
            params[name] = numpyro.sample(name, dist.ImproperUniform(constraint or default, (), shape))
            if prior is not None:
                numpyro.factor(f"{name} prior", prior.log_prob(params[name]).sum())
        inputs = None if x is None else jax.numpy.asarray(x.view())
        numpyro.sample("y", model.likelihood(params, model.function(params, inputs), inputs), obs=y.view())

    model = jax.tree.map(np.array, model)  # JAX cannot share one NumPy array between precisions
    return program


def numpyro_at_its_best(model, x, y, double=True, warmup=500):
    """A dense mass matrix, one program compiled beforehand, a thread for each chain, and the fastest keys."""
    with jax.enable_x64(double), numpyro.validation_enabled(False):
        start, potential, constrain, _ = initialize_model(jax.random.key(0), as_numpyro(model, x, y))

    # Over so many rows, XLA's YNNPACK kernels keep their scratch memory until the loop ends, and fill 24 GB.
    @jax.jit(compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""} if len(y) > 50_000 else None)
    def chain(seed):
        start_key, key = jax.random.split(jax.random.key(seed, impl="philox4x32"))
        flat, unravel = ravel_pytree(start.z)
        init, step = hmc(lambda z: potential(unravel(z)), algo="NUTS")
        first = jax.random.uniform(start_key, flat.shape, minval=-2, maxval=2)
        state = init(first, warmup, dense_mass=True, rng_key=key)
        _, positions = jax.lax.scan(lambda s, _: (new := step(s), new.z), state, length=warmup + DRAWS)
        return jax.vmap(lambda z: constrain(unravel(z)))(positions[warmup:])

    def one(seed):
        with jax.enable_x64(double):
            return jax.device_get(chain(seed))

    def run(seed):
        with ThreadPoolExecutor(CHAINS) as pool:
            chains = list(pool.map(one, range(CHAINS * seed, CHAINS * (seed + 1))))
        return jax.tree.map(lambda *draws: np.stack(draws), *chains)

    with numpyro.validation_enabled(False):
        one(0)
    return run


def numpyro_plain(model, x, y):
    """MCMC(NUTS(model)) as its documentation shows it, in float64. It compiles on every run."""

    def run(seed):
        with jax.enable_x64():
            options = {"num_warmup": 1000, "num_samples": DRAWS, "num_chains": CHAINS, "chain_method": "sequential"}
            mcmc = MCMC(NUTS(as_numpyro(model, x, y)), progress_bar=False, **options)
            mcmc.run(jax.random.key(seed))
            return jax.device_get(mcmc.get_samples(group_by_chain=True))

    return run


def nutpie_low_rank(model, x, y):
    """nutpie's sampler, calling the jitted NumPyro density."""
    with jax.enable_x64(), numpyro.validation_enabled(False):
        start, potential, constrain, _ = initialize_model(jax.random.key(0), as_numpyro(model, x, y))
        flat, unravel = ravel_pytree(start.z)
        density = jax.jit(jax.value_and_grad(lambda z: -potential(unravel(z)))).lower(flat).compile()
    to_params = jax.jit(jax.vmap(jax.vmap(lambda z: constrain(unravel(z)))))

    def log_density(z):
        with jax.enable_x64():
            value, gradient = density(z)
        return float(value), np.array(gradient)

    def expand(*_):
        return lambda z: {"z": z}

    compiled = from_pyfunc(flat.size, lambda: log_density, expand, [np.dtype(float)], [flat.shape], ["z"])

    def run(seed):
        options = {"chains": CHAINS, "draws": DRAWS, "seed": seed + 1, "progress_bar": False}
        trace = nutpie.sample(compiled, adaptation="low_rank", **options)
        with jax.enable_x64():
            return jax.device_get(to_params(np.asarray(trace.posterior["z"])))

    return run
