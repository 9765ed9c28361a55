"""Durable state, in SQLite or PostgreSQL. One process at a time writes a service's records."""
