"""Copies every service's stored state to one file, and back."""
