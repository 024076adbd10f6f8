"""The analyses that the commands print."""
