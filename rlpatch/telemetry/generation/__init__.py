"""Watch the rollout engine through its own statistics.

Each decode step gives a reading. `inbox` carries readings to the reporter's thread, `periods` adds them up into events
of the record, and `figures` says from one training step's events where generation's time went.
"""
