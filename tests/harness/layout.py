"""How a test job is laid out, in terms that both trainers have."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """A job's parallel sizes, and the settings in which it differs from the harness's defaults."""

    dp: int = 1
    pp: int = 1
    tp: int = 1
    offload: bool = False  # parameters and optimizer state leave the device between phases
    second_trainer: bool = False  # verl 0.8 and 0.9 each ship another training loop
    overrides: tuple[str, ...] = ()  # in the trainer's own syntax
    learning_rate: float = 3e-3

    @property
    def ranks(self) -> int:
        """Return the number of training ranks."""
        return self.dp * self.pp * self.tp
