"""The models that an admin has listed: where they run, how their files travel, and replacing their weights."""
