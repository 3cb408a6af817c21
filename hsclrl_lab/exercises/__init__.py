"""Exercises: a copy of hsclrl.py with six functions to write, and their spec."""
