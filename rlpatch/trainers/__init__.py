"""Adapters for the packages that rlpatch patches: their functions at each seam, their config keys and batch formats."""

from rlpatch.core import Upstream
from rlpatch.job import Job
from rlpatch.trainers.megatron.job import MegatronLMJob, NemoJob
from rlpatch.trainers.megatron.sites import MEGATRON
from rlpatch.trainers.ray import RAY
from rlpatch.trainers.sglang import SGLANG
from rlpatch.trainers.skyrl.job import SkyrlJob
from rlpatch.trainers.skyrl.sites import SKYRL
from rlpatch.trainers.torch import TORCH
from rlpatch.trainers.transformers import TRANSFORMERS
from rlpatch.trainers.verl.job import VerlJob
from rlpatch.trainers.verl.sites import CODETIMING, VERL
from rlpatch.trainers.vllm import VLLM

# Patches name these packages' functions directly, so they have no seams.
HYDRA = Upstream("hydra-core", "hydra")
BRIDGE = Upstream("megatron-bridge", "megatron.bridge")

TRAINERS = (VERL, SKYRL)
UPSTREAMS = (RAY, HYDRA, TORCH, MEGATRON, BRIDGE, TRANSFORMERS, CODETIMING, VLLM, SGLANG, *TRAINERS)
JOBS: dict[str, type[Job]] = {"verl": VerlJob, "skyrl": SkyrlJob, "megatron": MegatronLMJob, "nemo": NemoJob}
