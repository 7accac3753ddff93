"""Runs a module's Python code on symbols, to learn what it computes for every size and value.

Dynamo could do that too, but takes seconds for each model. This tracer takes milliseconds, because it refuses all but
plain tensor code.
"""
