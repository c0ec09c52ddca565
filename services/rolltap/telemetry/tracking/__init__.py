"""What writes and reads both track about a request: its names, the rows that it shares, and their arrival."""
