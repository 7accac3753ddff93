"""The `blockops` command."""
