"""The `epic check` command, which validates a project before any long job starts."""
