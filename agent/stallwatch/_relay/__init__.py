"""One process on each host, through which its ranks report and read their GPUs."""
