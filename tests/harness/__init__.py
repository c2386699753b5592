"""Real trainers on the CPU, as forked ranks or as whole jobs, and the batches that the tests give them."""

from rlpatch.core import origins

# The tests' hooks and counters are instruments, not a job's own code. For that, see `checks.own_code`.
origins.LIBRARIES.add("tests")
