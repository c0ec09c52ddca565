"""One request as a self-contained HTML page. Python gathers the data, and the scripts in assets/ draw it."""
