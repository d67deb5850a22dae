"""Colour grey pictures. Several colourings are plausible: a mixture samples them, and a Gaussian's mean blurs them."""

import common
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pictures

import mapml
from mapml import functions, likelihoods

TO_YCC = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])  # as in JPEG
PATTERNS = 6
SAMPLES = 4


def split(images):
    """Brightness, and the two colour channels flattened. Noise of one step hides the 8-bit lattice."""
    channels = (images + np.random.default_rng(0).uniform(-0.5, 0.5, images.shape)) / 255 @ TO_YCC.T
    return channels[..., 0], channels[..., 1:].reshape(len(images), -1)


def painted(grey, amounts):
    colour = (usual + amounts @ patterns).reshape(*grey.shape, 2)
    return (np.concatenate([grey[..., None], colour], axis=-1) @ np.linalg.inv(TO_YCC).T).clip(0, 1)


options = common.picture_parser(__doc__, "tiles of two photos").parse_args()
data = common.announce(pictures.load(options.path) if options.path else pictures.photo_tiles(16), options)
if data.x_train.ndim != 4 or len(data.x_train) < 50:
    raise SystemExit("This example needs 50 or more training pictures in colour, shaped (N, H, W, 3).")
(x, colour), (x_test, colour_test) = split(np.concatenate([data.x_train, data.x_train[:, :, ::-1]])), split(data.x_test)
# A picture's colours are told by the amounts of a few smooth patterns, so each sample hangs together.
usual = colour.mean(axis=0)
patterns = np.linalg.svd((colour - usual)[:: len(x) // 1000 + 1], full_matrices=False)[2][:PATTERNS]
y, y_test = (colour - usual) @ patterns.T, (colour_test - usual) @ patterns.T

network, prior = functions.convnet([4] if options.quick else [8, 16], hidden=32), {"kernels": dist.Normal(0, 1)}
training = {"epochs": 15 if options.quick else max(8, 60_000 // len(x)), "batch_size": 64}
mixture = mapml.Model(network, likelihoods.gaussian_mixture(5, correlated=False), prior)
results = {"Gaussian MAP": mapml.fit_map(mapml.Model(network, likelihoods.gaussian(), prior), x, y, **training)}
results |= {f"mixture {way}": result for way, result in common.three_ways(mixture, x, y, **training).items()}

predictions = {title: mapml.predict(result, x_test) for title, result in results.items()}
strength = np.linalg.norm(y_test, axis=1).mean()
print(f"{'':<18}{'log density':>12}   colour strength, as a share of the truth's")
for title, found in predictions.items():
    kind, made = ("mean", found.mean) if title.startswith("Gaussian") else ("samples", found.sample(0, SAMPLES))
    share = np.linalg.norm(made, axis=-1).mean() / strength
    print(f"{title:<18}{found.log_prob(y_test).mean():>12.3f}   {share:.2f} ({kind})")

shown = np.sort(x_test.std(axis=(1, 2)).argsort()[len(x_test) // 2 :])[:14]  # ones with something to see
grey = x_test[shown]
lines = {
    "grey": np.repeat(grey[..., None], 3, axis=-1).clip(0, 1),
    "truth": data.x_test[shown] / 255,
    "Gaussian mean": painted(grey, predictions["Gaussian MAP"].mean[shown]),
}
for i, sample in enumerate(predictions["mixture MAP"].sample(0, SAMPLES)):
    lines[f"mixture sample {i + 1}"] = painted(grey, sample[shown])
figure, axes = plt.subplots(len(lines), figsize=(12, 6.2), layout="constrained")
for ax, (title, images) in zip(axes, lines.items(), strict=True):
    ax.imshow(np.hstack(np.pad(images, [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=1)))
    ax.set_ylabel(title, rotation=0, ha="right", va="center")
    ax.set(xticks=[], yticks=[], frame_on=False)
common.save(figure, options, __file__)
