"""Attention over neighbours and a feed-forward layer, for users' own models."""
