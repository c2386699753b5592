"""Checks of real training whose outcome rests on the clock. They use the tests' fixtures, and want an idle machine."""

from tests.conftest import _leave_no_trace  # noqa: F401
from tests.integration.workers.conftest import train, workers  # noqa: F401
