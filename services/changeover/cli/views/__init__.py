"""Commands that show what is going on, and change nothing."""
