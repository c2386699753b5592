"""The only package that knows upstream's names and versions."""

from rlpatch.trainers.megatron import MEGATRON
from rlpatch.trainers.ray import RAY
from rlpatch.trainers.skyrl import SKYRL
from rlpatch.trainers.torch import TORCH
from rlpatch.trainers.transformers import TRANSFORMERS
from rlpatch.trainers.verl import VERL

TRAINERS = (VERL, SKYRL)
UPSTREAMS = (RAY, TORCH, MEGATRON, TRANSFORMERS, *TRAINERS)
