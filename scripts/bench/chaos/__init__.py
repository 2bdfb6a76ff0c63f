"""A seeded run of requests and faults on a cluster of real processes, and a check of all that happened."""
