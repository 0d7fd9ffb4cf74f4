"""The serial front end: split the data, fit baselines, choose the kernel, and write prepared.h5."""
