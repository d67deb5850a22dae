"""Four workloads with the data already on an accelerator, warm, beside PyTorch and NumPyro.

python benchmarks/accelerator.py [--share 0.01] [--fashion PATH]

With no accelerator it uses a second, virtual CPU, which takes the same path through mapml: pass a small --share.
"""

import argparse
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import torch
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

import mapml
from mapml import functions, interop, likelihoods

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))

LOGISTIC = mapml.Model(functions.linear(), likelihoods.bernoulli(), {"coef": dist.Normal(0, 1)})
TORCH = "cuda" if torch.cuda.is_available() else "cpu"


def on_device(*arrays):
    with jax.enable_x64():
        return jax.block_until_ready(jax.device_put(arrays, jax.devices()[jax.default_backend() == "cpu"]))


def timed(run, rounds=3):
    """The quickest of some warm runs, and the answer, which `run` must bring to the host."""
    answer, seconds = run(), []
    for _ in range(rounds):
        started = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - started)
    return min(seconds), answer


def labelled(rows, columns):
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, columns))
    return x, (x @ random.normal(size=columns) / columns**0.5 + random.logistic(size=rows) > 0).astype(float)


def softmax(x, y):
    model, rows = LOGISTIC.replace(likelihood=likelihoods.categorical()), on_device(x, y)
    seconds, fit = timed(lambda: mapml.fit_map(model, *rows, dtype=np.float32))
    lowest = -fit.log_likelihood + np.sum(fit.params["coef"] ** 2) / 2
    yield "mapml", seconds, f"{fit.status.name} at {lowest:.2f}"
    inputs, targets = torch.tensor(x, device=TORCH), torch.tensor(y, device=TORCH).long()

    def by_torch():
        layer = torch.nn.Linear(x.shape[1], 10, device=TORCH)
        solver, reached = torch.optim.LBFGS(layer.parameters(), max_iter=50, line_search_fn="strong_wolfe"), np.inf

        def objective():
            solver.zero_grad()
            total = torch.nn.functional.cross_entropy(layer(inputs), targets, reduction="sum")
            (total := total + (layer.weight**2).sum() / 2).backward()
            return total

        for _ in range(100):
            if (reached := solver.step(objective).item()) < lowest + 0.4:
                break
        return reached

    seconds, reached = timed(by_torch, rounds=1)
    yield "PyTorch L-BFGS", seconds, f"at {reached:.2f}"


def logistic(rows):
    x, y = on_device(*labelled(rows, 100))
    seconds, fit = timed(lambda: mapml.fit_map(LOGISTIC, x, y))
    yield "mapml", seconds, f"{fit.status.name}, first slope {fit.params['coef'][0]:.5f}"

    @jax.jit
    def five_steps(x, y):
        def step(_, coef):
            p = jax.nn.sigmoid(x @ coef)
            return coef - jnp.linalg.solve((x.T * (p - p**2)) @ x + jnp.eye(len(coef)), (p - y) @ x + coef)

        return jax.lax.fori_loop(0, 5, step, jnp.zeros(x.shape[1]))

    with jax.enable_x64():
        seconds, coef = timed(lambda: np.asarray(five_steps(x, y)))
    yield "five plain Newton steps, no intercept", seconds, f"first slope {coef[0]:.5f}"


def neighbours(train, queries, metric):
    rows, tensors = on_device(train, queries), [torch.tensor(a, device=TORCH) for a in (train, queries)]
    seconds, ours = timed(lambda: mapml.neighbors.search(*rows, metric=metric)[1][:, 0])
    yield "mapml", seconds, ""

    def by_torch():
        blocks = (torch.cdist(block, tensors[0], float(metric[1])).argmin(dim=1) for block in tensors[1].split(2000))
        return torch.cat(list(blocks)).cpu().numpy()

    seconds, theirs = timed(by_torch)
    yield "PyTorch cdist", seconds, f"agrees on {np.mean(ours == theirs):.2%}"


def nuts(rows):
    """Compilation is included for both."""
    x, y = labelled(rows, 25)

    def by_numpyro():
        sampler = NUTS(interop.to_numpyro(LOGISTIC, x, y), dense_mass=True)
        chains = MCMC(
            sampler, num_warmup=500, num_samples=1000, num_chains=4, chain_method="vectorized", progress_bar=False
        )
        chains.run(jax.random.key(0))
        return chains.get_samples(group_by_chain=True)

    def by_mapml():
        return mapml.sample_posterior(LOGISTIC, *on_device(x, y)).draws

    for name, run in {"mapml": by_mapml, "NumPyro, 4 vectorised chains": by_numpyro}.items():
        started = time.perf_counter()
        draws = np.asarray(run()["coef"])
        seconds = time.perf_counter() - started
        yield name, seconds, f"{effective_sample_size(draws).min() / seconds:.0f} ESS/s"


def main():
    import pictures

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1.0, help="of the rows")
    parser.add_argument("--fashion", type=Path, default=pictures.FASHION_MNIST, help="Fashion-MNIST's IDX files")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    images, share = pictures.load(options.fashion), options.share
    train, queries = (
        a[: int(share * len(a))].reshape(-1, 784) / np.float32(255) for a in (images.x_train, images.x_test)
    )
    workloads = {
        f"softmax, {len(train):,} x 784": softmax(train, images.y_train[: len(train)]),
        f"logistic MAP, {share * 1e7:,.0f} x 100": logistic(int(share * 1e7)),
        f"L2 neighbours, {len(queries):,} in {len(train):,}": neighbours(train, queries, "l2"),
        f"L1 neighbours, {len(queries):,} in {len(train):,}": neighbours(train, queries, "l1"),
        f"NUTS, logistic {share * 1e5:,.0f} x 25": nuts(int(share * 1e5)),
    }
    print(f"JAX on {jax.devices()[0].device_kind}, PyTorch on {TORCH}\n\n| workload | contestant | seconds | answer |")
    print("| --- | --- | --- | --- |")
    for title, rows in workloads.items():
        for contestant, seconds, answer in rows:
            print(f"| {title} | {contestant} | {seconds:.3g} | {answer} |", flush=True)


if __name__ == "__main__":
    main()
