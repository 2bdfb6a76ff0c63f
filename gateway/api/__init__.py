"""The HTTP API: each dialect translates to and from the one internal request."""
