"""Reading, checking and staging new weights."""
