"""Commands for the gate, for tokens and backups, and for measuring a deployment."""
