"""What every layer shares: molecules, labels, data sets and their storage."""
