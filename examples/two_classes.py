"""Two classes of RGB pictures. So many pixels separate the training set, so only a prior gives an answer."""

import common
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pictures

import mapml
from mapml import functions, likelihoods, plots

parser = common.picture_parser(__doc__, "tiles of two photos")
parser.add_argument("--classes", nargs=2, metavar="NAME", help="the two to tell apart (default: the first two)")
options = parser.parse_args()
data = pictures.load(options.path) if options.path else pictures.photo_tiles(8 if options.quick else 24)
names = options.classes or data.names[:2]
if len(set(names) & set(data.names)) != 2:
    raise SystemExit(f"--classes takes two different ones of {', '.join(data.names)}.")
first, second = map(data.names.index, names)
train, test = np.isin(data.y_train, [first, second]), np.isin(data.y_test, [first, second])
pair = data.x_train[train], 1 * (data.y_train[train] == second), data.x_test[test], 1 * (data.y_test[test] == second)
data = common.announce(pictures.Pictures(*pair, names, data.source), options)

model = mapml.Model(functions.linear(), likelihoods.bernoulli(), {"coef": dist.Normal(0, 0.1)})
results = common.three_ways(model, data.x_train / 255, data.y_train)
predictions = {title: mapml.predict(result, data.x_test / 255) for title, result in results.items()}
common.print_scores(predictions, data.y_test)

layout = [["ML", "MAP", "reliability"], ["ranked"] * 3]
figure, axes = plt.subplot_mosaic(layout, figsize=(11, 6), height_ratios=[3, 1], layout="constrained")
for title in ("ML", "MAP"):
    plots.templates(results[title], data.x_train.shape[1:], names=names, ax=axes[title])
    axes[title].set_title(f"{title} template")
plots.reliability(predictions, data.y_test, bins=5, ax=axes["reliability"])
chance, width = predictions["Laplace"].probs[:, 1], data.x_test.shape[2]
shown = chance.argsort()[np.linspace(0, len(chance) - 1, 12).astype(int)]
axes["ranked"].imshow(np.hstack(data.x_test[shown]), cmap="gray")
captions = [f"{chance[i]:.2f}\n{names[data.y_test[i]]}" for i in shown]
axes["ranked"].set_xticks(width * (np.arange(len(shown)) + 0.5), captions, parse_math=False, fontsize=9)
axes["ranked"].set_yticks([])
axes["ranked"].set_title(
    f"test pictures by Laplace's probability of {names[1]}, and their true class", parse_math=False
)
common.save(figure, options, __file__)
