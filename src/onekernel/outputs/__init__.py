"""The output folder: the model, predictions, metrics and the report."""
