"""The `epic demo` command, which runs the paper's method at a small scale on generated video."""
