"""The schema, and each table's rows."""
