"""Proves from a trace what a module computes. A trial on random numbers confirms each match, but never makes one."""
