"""The kvferry command, one file per subcommand."""
