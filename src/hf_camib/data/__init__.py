"""Files to examples. Nothing here knows a model."""
