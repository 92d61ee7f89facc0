"""The `epic report` command, which writes the results as one self-contained HTML page."""
