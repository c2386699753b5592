"""The launch rules and the memory footprint that are particular to SkyRL."""
