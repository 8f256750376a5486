"""Reading checkpoint files without running any code from them, and gpcalc's own converted format."""
