"""Runnable examples. A package only so that the tests and the benchmark can import them."""
