"""`rlpatch tune`: time a few settings of the rollout engine on the user's own job. docs/generation.md has the method.

`trials` reads what a job reported, `levers` proposes settings, and `search` picks the trials and judges the winner.
"""
