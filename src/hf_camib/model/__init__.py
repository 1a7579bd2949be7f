"""Tensors to logits and losses. Nothing here knows a file or a data set."""
