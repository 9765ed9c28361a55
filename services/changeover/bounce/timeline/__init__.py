"""Keeps a day of each app's availability, for people to look at."""
