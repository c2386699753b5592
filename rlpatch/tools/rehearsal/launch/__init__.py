"""`rlpatch rehearse`: train a shrunk copy of a user's launch, stock and then patched, on the same batches.

`reading` turns the script into a command, and `runs` starts it twice, through a fork server (`host`, `server`,
`client`). Inside each run, `gradients` and `batches` record or replay what stock did. `result` gives the verdict.
"""
