"""Rounds weights to four bits so that a model's outputs, and not its weights, change least."""
