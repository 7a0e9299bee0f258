"""Input checks, sources of rows in memory, on disk or on a cluster, and their survey. Private."""
