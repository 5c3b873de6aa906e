"""The commands and the pytest plugin, and what they share."""
