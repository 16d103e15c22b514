"""The `foresight` command."""
