"""The order of a compilation, its search and report, and what is made of an artifact: exports and bundles."""
