"""The operators as typed, documented functions."""
