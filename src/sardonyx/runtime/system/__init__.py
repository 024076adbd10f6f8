"""Everything that calls the operating system: memory, locks, limits and the loading of code."""
