"""General helpers. They import nothing else of tilefuse."""
