"""Takes hosts out of service, and puts them back."""
