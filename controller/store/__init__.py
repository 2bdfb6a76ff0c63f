"""What controllers keep: in SQLite, and also in Redis when there are several."""
