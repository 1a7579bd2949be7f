"""From data to a saved checkpoint."""
