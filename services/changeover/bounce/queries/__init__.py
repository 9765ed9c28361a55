"""Answers that change nothing: previews, explanations and the stateless calls."""
