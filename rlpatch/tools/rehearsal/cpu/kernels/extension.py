"""What Transformer Engine's compiled extension has besides kernels: enumerations, and facts about the libraries."""

from typing import Any

from rlpatch.tools.rehearsal.cpu.kernels import cudnn


class _OpenEnumeration(type):
    """An enumeration that gains each member as it is first named. Every release expects exactly its own."""

    __members__: dict[str, Any]

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in cls.__members__:
            cls.__members__[name] = cls(len(cls.__members__))
            cls.__members__[name].name = name
        return cls.__members__[name]


DType, NVTE_Fused_Attn_Backend = (
    _OpenEnumeration(name, (int,), {"__members__": {}, "__module__": __name__})
    for name in ("DType", "NVTE_Fused_Attn_Backend")
)
_num_cublas_streams = 1  # the experts' products run one after another


def get_fused_attn_backend(*arguments: object) -> object:
    """Say that cuDNN has a kernel. Its half of the choice is compiled, and here refuses nothing until it is called."""
    backend = NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen
    return (backend, "") if len(arguments) == 1 else backend  # later releases pass one object, and get a reason too


def get_cudnn_version() -> int:
    """Return the version of cuDNN whose layouts the kernels follow."""
    return cudnn.VERSION


def get_num_cublas_streams() -> int:
    """Return how many streams a grouped product uses."""
    return _num_cublas_streams
