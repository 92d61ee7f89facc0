"""The `epic` command, whose subcommands combine extraction, training and the ensemble."""
