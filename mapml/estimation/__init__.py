"""Maximum-likelihood and MAP fits: the choice of solver, the verdict, and standard errors."""
