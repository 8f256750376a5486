"""What the driver and its ranks both know: the messages, the channel that carries them, and the settings."""
