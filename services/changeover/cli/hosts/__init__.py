"""Commands that drain, maintain and swap hosts."""
