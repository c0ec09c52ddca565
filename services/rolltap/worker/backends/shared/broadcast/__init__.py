"""The worker's end of the groups over which a trainer broadcasts its weights."""
