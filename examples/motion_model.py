"""A wheeled robot's true speeds from its odometry: Gaussian against heavy-tailed noise, and where a path may end."""

import common
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
from scipy import stats

import mapml
from mapml import likelihoods

COLUMNS = ["t", "v", "omega", "x_true", "y_true", "theta_true", "true_valid"]
FEW, HORIZON, PATHS = 30, 100, 200  # rows of a short calibration; steps of a path; paths from each start


def drive(start, speeds, dt):
    """Poses (x, y, heading) after each step of `speeds`, which is shaped (..., steps, 2): forward, turning."""
    moves, turns = speeds[..., 0] * dt, speeds[..., 1] * dt
    after = start[..., 2:] + turns.cumsum(axis=-1)
    x, y = (moves * np.cos(after - turns)).cumsum(axis=-1), (moves * np.sin(after - turns)).cumsum(axis=-1)
    return np.stack([start[..., :1] + x, start[..., 1:2] + y, after], axis=-1)


def simulated(rows):
    random, t = np.random.default_rng(0), 0.1 * np.arange(rows)
    odometry = np.column_stack([0.3 + 0.15 * np.sin(t / 5), 0.4 * np.sin(t / 3.1)])
    speeds = 0.93 * odometry + [0.02, 0] + 0.04 * random.standard_t(3, (rows, 2))  # a wheel slips now and then
    return t, *odometry.T, *drive(np.zeros(3), speeds, 0.1).T, np.ones(rows)


options = common.robot_options(__doc__, f"a log in time order, with the columns {', '.join(COLUMNS)}")
log = common.numbers(common.read_csv(options.csv), COLUMNS, 4 * HORIZON) if options.csv else simulated(12_000)
t, v, omega, *pose, valid = log
print(f"Data: {options.csv or 'simulated'}, {len(t)} rows; the first half trains")
dt, poses = np.diff(t), np.column_stack(pose)
if (dt <= 0).any():
    raise SystemExit(f"t must increase, but does not in data row {np.argmax(dt <= 0) + 2}.")
if np.abs(np.diff(poses[:, 2])).max() > 3 * np.pi:
    raise SystemExit("theta_true jumps by more than a full turn. It must be in radians.")

half, measured = len(dt) // 2, np.flatnonzero((valid[1:] == 1) & (valid[:-1] == 1))
train, test = measured[measured < half], measured[measured >= half]
if min(len(train), len(test)) < FEW:
    raise SystemExit(f"Each half of the log needs {FEW} or more steps with true_valid = 1 at both ends.")

# A tracker's markers are never mounted quite straight. Take the heading to be the way that the wheels roll.
moves = np.diff(poses[:, 0] + 1j * poses[:, 1]) * np.exp(-1j * poses[:-1, 2])  # forward + i sideways
skew = np.angle(moves[train] @ v[1:][train])
poses[:, 2] += skew
print(f"The robot rolls {np.degrees(skew):+.1f} degrees off its tracked heading; that is corrected.\n")

# Row k holds the odometry at k, and the true speeds from k - 1 to k. Headings wrap at pi.
x = np.column_stack([v, omega])[1:]
y = np.column_stack([(moves * np.exp(-1j * skew)).real, np.diff(np.unwrap(poses[:, 2]))]) / dt[:, None]
few = train[np.linspace(0, len(train) - 1, FEW).astype(int)]

gaussian = mapml.Model(
    lambda p, odometry: p["gain"] * odometry + p["bias"],
    likelihoods.gaussian(),
    prior={"gain": dist.Normal(1, 0.1), "bias": dist.Normal(0, 0.05), "sigma": dist.LogNormal(np.log(0.05), 1)},
    init={"gain": np.ones(2), "bias": np.zeros(2)},
    rowwise=True,
)
student = gaussian.replace(likelihood=likelihoods.student_t(4))
results = {
    "Gaussian ML": mapml.fit_ml(gaussian, x[train], y[train]),
    "Student-t ML": mapml.fit_ml(student, x[train], y[train]),
    f"t, {FEW} rows, ML": mapml.fit_ml(student, x[few], y[few]),
    f"t, {FEW} rows, MAP": mapml.fit_map(student, x[few], y[few]),
    f"t, {FEW} rows, Laplace": mapml.fit_laplace(student, x[few], y[few], draws=PATHS),
}


def roll_out(result, steps):
    """Positions shaped (paths, stretches, steps, 2). A path keeps one draw of the parameters throughout."""
    if isinstance(result, mapml.Posterior):
        params = {name: draws[0][:, None, None] for name, draws in result.draws.items()}
    else:
        params = result.params
    random, shape = np.random.default_rng(0), (PATHS, *x[steps].shape)
    noise = random.normal(size=shape) if result is results["Gaussian ML"] else random.standard_t(4, shape)
    speeds = gaussian.function(params, x[steps]) + params["sigma"] * noise
    return drive(poses[steps[:, 0]], speeds, dt[steps])[..., :2]


steps = np.arange(half, len(x) - HORIZON, HORIZON)[:, None] + np.arange(HORIZON)
steps = steps[: 20 if options.quick else 200]
truth = poses[steps + 1, :2]
paths = {name: roll_out(result, steps) for name, result in results.items()}
print(f"Log density of a held-out step; then, over {len(steps)} stretches of {HORIZON} steps,")
print("the radius that holds 90% of the rolled-out ends, and how often it holds the true end.\n")
print(f"{'':<22}{'gains':>14}{'log density':>13}{'radius, m':>11}{'holds':>7}")
for name, result in results.items():
    centre = np.median(paths[name][:, :, -1], axis=0)
    radius = np.quantile(np.linalg.norm(paths[name][:, :, -1] - centre, axis=-1), 0.9, axis=0)
    holds = np.mean(np.linalg.norm(truth[:, -1] - centre, axis=-1) < radius)
    gains = (result.mean if isinstance(result, mapml.Posterior) else result.params)["gain"]
    density = mapml.predict(result, x[test]).log_prob(y[test]).mean()
    print(f"{name:<22}{gains[0]:>7.3f}{gains[1]:>7.3f}{density:>13.3f}{radius.mean():>11.3f}{holds:>7.0%}")

figure, panels = plt.subplots(2, 3, figsize=(12, 7.5), layout="constrained")
first, *others = panels.flat
errors = (y - gaussian.function(results["Student-t ML"].params, x))[test, 1]
edges = np.linspace(-1, 1, 81) * np.quantile(np.abs(errors), 0.998)
heights = first.hist(errors, edges, density=True, log=True, color="0.8")[0]
first.plot(edges, stats.norm.pdf(edges, 0, results["Gaussian ML"].params["sigma"][1]), label="Gaussian")
first.plot(edges, stats.t.pdf(edges, 4, 0, results["Student-t ML"].params["sigma"][1]), label="Student-t")
first.set_ylim(heights[heights > 0].min() / 2, 2 * heights.max())
first.set(xlabel="held-out turn-rate error, rad/s", ylabel="density")
first.legend()
shown = np.linalg.norm(truth[:, -1] - truth[:, 0], axis=-1).argsort()[len(steps) // 2]
for axes, (name, rolled) in zip(others, paths.items(), strict=True):
    axes.plot(*rolled[:, shown].T, color="C0", alpha=0.08, linewidth=0.7)
    axes.scatter(*rolled[:, shown, -1].T, s=5, color="C0")
    axes.plot(*truth[shown].T, "o-", color="C3", markevery=[-1])
    middle, reach = (truth[shown].min(axis=0) + truth[shown].max(axis=0)) / 2, 0.75 * np.ptp(truth[shown], axis=0).max()
    axes.set(title=name, xlabel="x, m", ylabel="y, m", aspect="equal")
    axes.axis([middle[0] - reach, middle[0] + reach, middle[1] - reach, middle[1] + reach])
figure.suptitle(
    f"{HORIZON} steps rolled out from {'logged' if options.csv else 'simulated'} odometry; the truth in red"
)
common.save(figure, options, __file__)
