"""SkyRL on the CPU platform."""
