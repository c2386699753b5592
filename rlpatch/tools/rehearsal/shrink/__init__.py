"""Make a launch small enough for one machine's CPU. Sizes shrink, and features stay."""
