"""Crafter compiled with numba: its rules, terrain and frames, and our captions."""
