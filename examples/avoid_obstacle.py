"""Learn to steer from drivers who pass an obstacle on either side. A Gaussian averages left and right, and hits it."""

import common
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist

import mapml
from mapml import functions, likelihoods

RADIUS, CLEARANCE, STEP = 0.7, 1.2, 0.15  # metres; the obstacle is at the origin, and the way leads along x
random = np.random.default_rng(0)


def drivers(places):
    """Straight on if that is clear, or else along a tangent. The gentler of the two is the likelier."""
    bearing = np.arctan2(-places[:, 1], -places[:, 0])
    width = np.arcsin(CLEARANCE / np.linalg.norm(places, axis=1))
    left, right = bearing + width, bearing - width
    swerve = np.where(random.uniform(right, left) < 0, left, right)
    return np.where((right < 0) & (left > 0), swerve, 0) + random.normal(0, 0.05, len(places))


def demonstrations(rows):
    places = random.uniform([-4, -2], [1, 2], (2 * rows, 2))
    places = places[np.linalg.norm(places, axis=1) > CLEARANCE][:rows]
    return places, drivers(places)


def roll_out(result, starts):
    """Paths shaped (steps, robots, 2), and which robots hit the obstacle. Those stop there."""
    path, hit = [starts], np.zeros(len(starts), bool)
    for _ in range(36):
        prediction = mapml.predict(result, path[-1])
        heading = prediction.mode if hasattr(prediction, "modes") else prediction.mean  # the likeliest, either way
        path.append(path[-1] + STEP * np.column_stack([np.cos(heading), np.sin(heading)]) * ~hit[:, None])
        hit |= np.linalg.norm(path[-1], axis=1) < RADIUS
    return np.array(path), hit


options = common.robot_options(__doc__)
(x, y), (x_test, y_test) = demonstrations(600), demonstrations(600)
print(f"Data: simulated, {len(x)} places with the heading that a driver chose at each\n")

prior = {"kernels": dist.Normal(0, 1), "biases": dist.Normal(0, 3)}
gaussian = mapml.Model(functions.mlp([16]), likelihoods.gaussian(), prior)
mixture = gaussian.replace(likelihood=likelihoods.gaussian_mixture(2))
training = {"epochs": 300 if options.quick else 1000, "batch_size": 100}
results = {"Gaussian MAP": mapml.fit_map(gaussian, x, y, **training)}
results |= {f"mixture {way}": result for way, result in common.three_ways(mixture, x, y, **training).items()}

offsets = np.linspace(-RADIUS, RADIUS, 10 if options.quick else 40)
starts = np.column_stack([np.full(len(offsets), -4), offsets])  # all on a collision course
figure, panels = plt.subplots(2, 3, figsize=(13, 7), layout="constrained")
print(f"{'':<18}{'log density':>12}{'collisions':>12}")
for axes, (name, result) in zip(panels.flat[2:], results.items(), strict=True):
    paths, hit = roll_out(result, starts)
    density = mapml.predict(result, x_test).log_prob(y_test).mean()
    print(f"{name:<18}{density:>12.3f}{hit.sum():>6} of {len(hit)}")
    for robot, crashed in enumerate(hit):
        axes.plot(*paths[:, robot].T, color="C3" if crashed else "C0", linewidth=0.8)
    axes.set_title(f"{name}: {hit.sum()} of {len(hit)} collide")
panels[0, 0].quiver(*x.T, np.cos(y), np.sin(y), y, cmap="coolwarm", clim=(-0.6, 0.6), scale=30, width=0.004)
panels[0, 0].set_title("Simulated drivers turn left (red) or right (blue)")
for axes in [panels[0, 0], *panels.flat[2:]]:
    axes.add_patch(plt.Circle((0, 0), RADIUS, color="0.3"))
    axes.set(xlim=(-4.1, 1.5), ylim=(-2.1, 2.1), aspect="equal", xlabel="x, m", ylabel="y, m")

headings, ahead = np.linspace(-1.2, 1.2, len(x_test)), np.tile([-2.0, 0], (len(x_test), 1))
panels[0, 1].hist(drivers(ahead), 60, density=True, color="0.8", label="drivers")
for name, result in results.items():
    panels[0, 1].plot(headings, np.exp(mapml.predict(result, ahead).log_prob(headings)), label=name)
panels[0, 1].set(title="With the obstacle 2 m dead ahead", xlabel="heading, rad", ylabel="density")
panels[0, 1].legend(loc="upper center", fontsize="small")
common.save(figure, options, __file__)
