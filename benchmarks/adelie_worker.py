"""adelie needs NumPy 1, so it runs in an environment of its own: a path for each line on standard input."""

import sys

import adelie
import numpy as np

problem = np.load(sys.argv[1])
x, y, penalties = np.asfortranarray(problem["x"]), problem["y"], problem["penalties"]
for threads in sys.stdin:
    glm = adelie.glm.gaussian(y)
    options = {"early_exit": False, "progress_bar": False, "tol": 1e-11, "n_threads": int(threads)}
    state = adelie.grpnet(x, glm, lmda_path=penalties, **options)
    sys.stdout.buffer.write(np.column_stack([state.betas.toarray(), state.intercepts]).tobytes())
    sys.stdout.buffer.flush()
