"""c10d calls as values: what tracing, capture and dry runs all read."""
