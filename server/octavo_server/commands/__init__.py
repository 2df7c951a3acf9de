"""The `serve` and `chat` subcommands."""
