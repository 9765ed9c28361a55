"""Runs a service as a process: its ports, its turn as leader, and what surrounds each call."""
