"""Faster forms of a model, which compute the same function."""
