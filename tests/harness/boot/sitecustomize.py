"""Put each process of a job on the CPU platform. Python runs this at start-up if its folder is on PYTHONPATH."""

from tests.harness import instruments

instruments.install_in_driver()
