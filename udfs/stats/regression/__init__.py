"""Linear, logistic, conditional logistic and Cox model fitting."""
