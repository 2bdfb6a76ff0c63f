"""A package, so that its browser is shared by these tests and is gone before any that need an event loop."""
