"""Runs that train a model with no plan: its tensors, the checks on its uploads, its optimizers."""
