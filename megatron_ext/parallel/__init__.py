"""How work is shared among ranks."""
