"""Each command as a function that ties the layers together."""
