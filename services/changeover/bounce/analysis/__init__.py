"""Judges canaries, by their errors beside the stable version's and by their checks."""
