"""Reads PaaSTA's soa-configs. docs/migrating.md says how each setting maps."""
