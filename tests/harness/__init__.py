"""Real trainers on the CPU, as forked ranks or as whole jobs, and the batches that the tests give them."""

from rlpatch.core import origins
from rlpatch.trainers import known_code

# The tests' hooks and counters are instruments, not a job's own code. For that, see `checks.own_code`.
origins.LIBRARIES.add("tests")
known_code.RPC_MODULES.add(f"{__name__}.lockstep")
known_code.TRUSTED_LOOPS.add(__name__)
