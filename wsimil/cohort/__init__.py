"""Label tables, splits and bags."""
