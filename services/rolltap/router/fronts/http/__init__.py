"""The HTTP front: a server, a package for each dialect, and the code that the dialects share."""
