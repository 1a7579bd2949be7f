"""Saving and publishing checkpoints, with their cards."""
