"""The commands, and what only they need. `rlpatch.apply()` imports nothing from here."""
