"""Handwritten digits three ways: the nearest neighbour, a template for each class, and a ConvNet."""

import common
import matplotlib.pyplot as plt
import numpyro.distributions as dist
import pictures

import mapml
from mapml import functions, likelihoods, neighbors, plots

options = common.picture_parser(__doc__, "scikit-learn's digits").parse_args()
data = common.announce(pictures.load(options.path), options)
x, x_test = data.x_train / 255, data.x_test / 255  # Priors are in the units of x.
classes = likelihoods.categorical(range(len(data.names)))

softmax = mapml.Model(functions.linear(), classes, {"coef": dist.Normal(0, 1)})
convnet = mapml.Model(
    functions.convnet([8] if options.quick else [16, 32], hidden=64), classes, {"kernels": dist.Normal(0, 0.5)}
)
epochs = min(30, max(5, 60_000 // len(x)))
results = {
    "softmax": common.three_ways(softmax, x, data.y_train, **{"epochs": epochs} if options.quick else {}),
    "ConvNet": common.three_ways(convnet, x, data.y_train, epochs=10 if options.quick else epochs),
}
votes = neighbors.classify(data.x_train, data.y_train, data.x_test)
predictions = {"nearest neighbour": votes} | {
    f"{kind} {way}": mapml.predict(result, x_test) for kind in results for way, result in results[kind].items()
}
common.print_scores(predictions, data.y_test)

figure, axes = plt.subplots(2, 2, figsize=(11, 9), layout="constrained")
shown = (votes.labels == data.y_test).argsort(kind="stable")[:4]
_, nearest = neighbors.search(data.x_train, data.x_test[shown], k=min(5, len(x)))
labels = {"labels": data.y_train, "truth": data.y_test[shown], "names": data.names}
plots.neighbors(data.x_train, data.x_test[shown], nearest, **labels, ax=axes[0, 0])
axes[0, 0].set_title("nearest neighbours, with their mistakes first")
plots.templates(results["softmax"]["MAP"], x.shape[1:], names=data.names, ax=axes[0, 1])
axes[0, 1].set_title("softmax MAP: red speaks for the class")
plots.confusion(predictions["ConvNet Laplace"], data.y_test, names=data.names, ax=axes[1, 0])
axes[1, 0].set_title(f"ConvNet Laplace: {axes[1, 0].get_title()}")
plots.reliability({t: p for t, p in predictions.items() if t.startswith("ConvNet")}, data.y_test, bins=5, ax=axes[1, 1])
common.save(figure, options, __file__)
