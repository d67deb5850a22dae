"""A runner's legs in 3D from a side view, in which left and right look alike. Their average is no pose at all."""

import common
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist

import mapml
from mapml import functions, likelihoods

BONE = 0.45  # metres, of a thigh or a shin
HIPS = np.array([[0, 0.12, 0], [0, -0.12, 0]])  # left, right; the axes point forward, left and up
random = np.random.default_rng(0)


def runners(rows):
    """What the camera sees, front leg first; and the 3D knee and ankle of the left leg, then of the right."""
    stride = random.uniform(0.5, 1.1, (rows, 1)) * [1, -0.8]
    angles = np.stack([stride, stride - random.uniform(0.2, 1, (rows, 2))], axis=-1)  # of thigh and shin, from upright
    legs = (BONE * np.stack([np.sin(angles), 0 * angles, -np.cos(angles)], axis=-1)).cumsum(axis=2)
    seen = legs[..., [0, 2]] + random.normal(0, 0.01, (rows, 2, 2, 2))
    left_leads = random.random((rows, 1, 1, 1)) < 0.5
    joints = np.where(left_leads, legs, legs[:, ::-1]) + HIPS[:, None] + random.normal(0, 0.01, legs.shape)
    return seen.reshape(rows, 8), joints.reshape(rows, 12)


def skeleton(poses):
    """Shaped (..., leg, joint, 3), with the hips put in."""
    joints = poses.reshape(*poses.shape[:-1], 2, 2, 3)
    return np.concatenate([np.broadcast_to(HIPS[:, None], joints[..., :1, :].shape), joints], axis=-2)


options = common.robot_options(__doc__)
(x, y), (x_test, y_test) = runners(200), runners(30 if options.quick else 200)
print(f"Data: simulated, {len(x)} training and {len(x_test)} test poses, with bones of {100 * BONE:.0f} cm\n")

network = functions.mlp([4 if options.quick else 8])
gaussian = mapml.Model(network, likelihoods.gaussian(), {"kernels": dist.Normal(0, 0.5)})
mixture = gaussian.replace(likelihood=likelihoods.gaussian_mixture(2, correlated=False))
training = {"epochs": 300 if options.quick else 1000, "batch_size": 100}
results = {"Gaussian MAP": mapml.fit_map(gaussian, x, y, **training)}
results |= {f"mixture {way}": result for way, result in common.three_ways(mixture, x, y, **training).items()}

print("The mean length of a predicted thigh, and the joints' mean distance from the truth in the nearest answer.\n")
print(f"{'':<18}{'log density':>12}{'answers':>9}{'thigh, cm':>11}{'distance, cm':>14}")
answers = {}
for name, result in results.items():
    prediction = mapml.predict(result, x_test)
    answers[name] = poses = prediction.mean[:, None] if name.startswith("Gaussian") else prediction.modes.means
    thigh = np.linalg.norm(np.diff(skeleton(poses), axis=-2)[..., 0, :], axis=-1).mean()
    distance = np.linalg.norm((poses - y_test[:, None]).reshape(*poses.shape[:2], 4, 3), axis=-1).mean(axis=-1)
    print(
        f"{name:<18}{prediction.log_prob(y_test).mean():>12.2f}{poses.shape[1]:>9}"
        f"{100 * thigh:>11.1f}{100 * distance.min(axis=1).mean():>14.1f}"
    )

row = x_test[:, 0].argmax()  # the longest stride
weights = mapml.predict(results["mixture MAP"], x_test).modes.weights[row]
shown = {"the truth": y_test[row], "Gaussian mean": answers["Gaussian MAP"][row, 0]}
shown |= {f"mixture mode {k + 1}, {weights[k]:.0%}": answers["mixture MAP"][row, k] for k in range(2)}
figure = plt.figure(figsize=(14, 3.6), layout="constrained")
camera = figure.add_subplot(1, 5, 1, title="what the camera sees", aspect="equal", xlim=(-0.9, 0.9), ylim=(-1, 0.6))
for leg in x_test[row].reshape(2, 2, 2):
    camera.plot(*np.vstack([[0, 0.5], [0, 0], leg]).T, "o-", color="0.3", linewidth=4)
camera.set_axis_off()
for place, (title, pose) in enumerate(shown.items(), 2):
    axes = figure.add_subplot(1, 5, place, projection="3d", title=title, elev=15, azim=-65)
    axes.plot(*np.vstack([HIPS, [0, 0, 0], [0, 0, 0.5]]).T, color="0.3", linewidth=4)
    for leg, colour in zip(skeleton(pose), ["C3", "C0"], strict=True):
        axes.plot(*leg.T, "o-", color=colour, linewidth=4)
    axes.set(xlim=(-0.8, 0.8), ylim=(-0.5, 0.5), zlim=(-0.9, 0.5), xticks=[], yticks=[], zticks=[], aspect="equal")
figure.suptitle("A simulated runner: the left leg in red, the right in blue")
common.save(figure, options, __file__)
