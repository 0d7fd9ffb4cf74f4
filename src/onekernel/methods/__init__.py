"""The mathematics on arrays: descriptors, kernels and baselines."""
