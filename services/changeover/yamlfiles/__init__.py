"""Reads YAML and JSON files into protobuf messages, and says on which line a mistake is."""
