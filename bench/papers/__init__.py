"""The two papers' own experiments."""
