"""The config file, and this machine's own files: the home folder, tokens and certificates."""
