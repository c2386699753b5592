"""The memory budget: measure each pass, lower a token budget that would not fit, and spend what is left free."""
