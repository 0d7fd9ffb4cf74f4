"""Exact kernel ridge regression for computational chemists, from a laptop to a cluster."""
