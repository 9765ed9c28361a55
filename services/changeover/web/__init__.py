"""The web page: static files, and a server that reaches the public API with its viewers' tokens."""
