"""Train on one kind of picture and test on another. Accuracy falls for all; the posterior loses confidence with it."""

from pathlib import Path

import common
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pictures
from scipy import ndimage

import mapml
from mapml import functions, likelihoods


def resized(images, shape, share):
    """Scaled to fill `share` of each side of `shape`, in the middle of a black frame."""
    inner = np.round(np.multiply(shape[:2], share)).astype(int)
    zoom = (1, *inner / images.shape[1:3], *[1] * (images.ndim - 3))
    small, (top, left) = ndimage.zoom(images, zoom, order=1, grid_mode=True, mode="nearest"), (shape[:2] - inner) // 2
    framed = np.zeros((len(images), *shape), images.dtype)
    framed[:, top : top + inner[0], left : left + inner[1]] = small
    return framed


parser = common.picture_parser(__doc__, "scikit-learn's digits")
parser.add_argument("--target", type=Path, help="another source of the same classes, instead of rotated pictures")
options = parser.parse_args()
data = common.announce(pictures.load(options.path), options)
conditions = {"as trained": (data.x_test, data.y_test)}
if options.target:
    other, shape = pictures.load(options.target), data.x_train.shape[1:]
    if other.names != data.names or other.x_test.ndim != data.x_test.ndim:
        raise SystemExit(f"{options.target} must have the same classes and colour channels as {data.source}.")
    for title, share in (("target, framed", 20 / 28), ("target, stretched", 1)):  # MNIST's digits fill 20 of 28 pixels
        conditions[title] = resized(other.x_test, shape, share), other.y_test
else:
    for angle in (15, 30, 45):
        turned = ndimage.rotate(data.x_test, angle, axes=(1, 2), reshape=False, order=1)
        conditions[f"turned {angle} degrees"] = turned, data.y_test

classes = likelihoods.categorical(range(len(data.names)))
model = mapml.Model(functions.mlp(64), classes, {"kernels": dist.Normal(0, 1)})
results = common.three_ways(
    model, data.x_train / 255, data.y_train, epochs=min(70, max(10, 100_000 // len(data.x_train)))
)

scores = {title: [] for title in results}
print(f"{'':<28}{'accuracy':>9}{'confidence':>12}{'log density':>13}")
for condition, (x, y) in conditions.items():
    for title, result in results.items():
        found = mapml.predict(result, x / 255)
        scores[title].append((np.mean(found.labels == y), found.probs.max(axis=1).mean(), found.log_prob(y).mean()))
        print(f"{condition:<20}{title:<8}" + "{:>9.3f}{:>12.3f}{:>13.3f}".format(*scores[title][-1]))

figure, (samples, hits, density) = plt.subplots(1, 3, figsize=(13, 4.5), layout="constrained")
samples.imshow(np.vstack([np.hstack(x[:5]) for x, _ in conditions.values()]), cmap="gray")
samples.set_yticks(data.x_test.shape[1] * (np.arange(len(conditions)) + 0.5), list(conditions))
samples.set_xticks([])
ticks = [condition.replace(" ", "\n", 1) for condition in conditions]
for title, colour in zip(results, ("C3", "C1", "C0"), strict=True):
    accuracy, confidence, log_density = np.transpose(scores[title])
    hits.plot(ticks, accuracy, "o-", color=colour, label=f"{title} accuracy")
    hits.plot(ticks, confidence, "o--", color=colour, fillstyle="none", label=f"{title} confidence")
    density.plot(ticks, log_density, "o-", color=colour, label=title)
hits.set(ylim=(0, 1.03), title="the gap between the lines is overconfidence")
density.set(title="log density of the true class", ylabel="nats a picture")
hits.legend()
density.legend()
common.save(figure, options, __file__)
