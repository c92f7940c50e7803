"""The checks of `Hacks()`. Each folder has its callback, its measuring and its `rules`."""
