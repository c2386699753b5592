"""Name a hang while it lasts.

The collector's `watchdog` knows when the step is overdue, and every reply tells a process when to check in next. Once
the step is overdue, each process's `responder` answers with its phase and its stack, from the reporter's thread. A
frozen process cannot, so a neighbour on its host reads its `phase_note`. The answers become a `hang`, and its `text`.
"""
