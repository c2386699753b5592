"""The only package that knows upstream's functions, keys and versions."""

from rlpatch.job import Job
from rlpatch.trainers.hydra import HYDRA
from rlpatch.trainers.megatron.bridge import BRIDGE
from rlpatch.trainers.megatron.job import MegatronLMJob, NemoJob
from rlpatch.trainers.megatron.sites import MEGATRON
from rlpatch.trainers.ray import RAY
from rlpatch.trainers.skyrl.job import SkyrlJob
from rlpatch.trainers.skyrl.sites import SKYRL
from rlpatch.trainers.torch import TORCH
from rlpatch.trainers.transformers import TRANSFORMERS
from rlpatch.trainers.verl.job import VerlJob
from rlpatch.trainers.verl.sites import VERL

TRAINERS = (VERL, SKYRL)
UPSTREAMS = (RAY, HYDRA, TORCH, MEGATRON, BRIDGE, TRANSFORMERS, *TRAINERS)
JOBS: dict[str, type[Job]] = {"verl": VerlJob, "skyrl": SkyrlJob, "megatron": MegatronLMJob, "nemo": NemoJob}
