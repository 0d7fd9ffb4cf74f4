"""Descriptors: one vector for each molecule or table row."""
