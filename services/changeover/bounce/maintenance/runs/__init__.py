"""Maintenance runs: drain a host, hand it over, reopen it, and go on."""
