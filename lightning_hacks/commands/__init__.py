"""The subcommands of `lightning-hacks`, one to a module."""
