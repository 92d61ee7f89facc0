"""The timeline model of a stack, which finds where actions start and stop in a video."""
