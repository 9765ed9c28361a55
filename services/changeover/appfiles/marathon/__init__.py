"""Reads Marathon's app and group definitions. docs/migrating.md says how each setting maps."""

from changeover.appfiles.marathon.groups import is_marathon, read_marathon

__all__ = ["is_marathon", "read_marathon"]
