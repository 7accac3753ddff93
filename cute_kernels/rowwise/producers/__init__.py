"""The stages that make rows of floats for an encoder."""
