"""Decides what to do next for one cloud group, from a snapshot of it. Pure."""
