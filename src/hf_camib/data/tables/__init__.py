"""The user's own tables: one reader for training, prediction, evaluation and calibration."""
