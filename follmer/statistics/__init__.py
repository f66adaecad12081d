"""Answers from a model's law: means, quantiles, probabilities, intervals and scores.

Functions take a model and encoded features. Results keep the engine's leading replicate axis, and a row's
result does not depend on the rows beside it.
"""
