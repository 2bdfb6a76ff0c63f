"""The web UI: static files that use only the public and admin routes."""
