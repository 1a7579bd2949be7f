"""Examples to answers: the pipelines, their predictor, and scoring files."""
