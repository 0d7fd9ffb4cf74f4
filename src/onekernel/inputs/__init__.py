"""Reading and checking what users bring: run files, molecules and tables."""
