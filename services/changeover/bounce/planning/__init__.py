"""Decides what to do next for one app, from a snapshot of it. Pure."""
