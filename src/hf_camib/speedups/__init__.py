"""Faster routes to the same results, applied to a model from outside."""
