"""The model that a rehearsal trains: the user's own if it is small, and otherwise a small one of its kind."""

import contextlib
import json
import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rlpatch.config.launch import flatten
from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.launch import plan
from rlpatch.tools.rehearsal.shrink import architecture
from rlpatch.tools.rehearsal.shrink.architecture import VISION_TOKENS, Config, text_part
from rlpatch.tools.rehearsal.shrink.sizes import Parallelism
from rlpatch.tools.rehearsal.task import END, write_tokenizer

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

MOST_PARAMETERS = 600_000_000  # over all ranks, for a model to be used as it is
LARGEST_AS_IT_IS = 200_000_000
# verl 0.9.1 generates nothing for these families unless their tokenizers have these.
FAMILY_TOKENS = {"deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"], "glm": ["<|observation|>", "<|user|>"]}
CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    f"{{% endfor %}}{{% endif %}}{END}{{{{ '\\n' }}}}{{% endfor %}}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
PLAIN: Config = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "tie_word_embeddings": False,
    "head_dim": 16,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
}
WITH_EXPERTS = PLAIN | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "norm_topk_prob": True}
WITH_EXPERTS |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@dataclass(frozen=True)
class Model:
    """The model that a rehearsal trains."""

    folder: Path
    config: Config
    is_real: bool = False  # the user's own weights, not random ones

    @property
    def layers(self) -> int:
        """Return the number of layers in the language model."""
        return int(text_part(self.config)["num_hidden_layers"])

    def engine_ranks(self, layout: Parallelism) -> int:
        """Return the ranks of one rollout engine. A real one splits the heads, and a real model's may not divide."""
        if not plan.current().has_real_engine:
            return layout.ranks
        return 1 if self.is_real else min(layout.ranks, 2)

    @property
    def sees_images(self) -> bool:
        """Return whether the model has a vision tower."""
        return "vision_config" in self.config


def prepare(name: str, layout: Parallelism, spare_stages: int = 0, role: str = "model") -> Model:
    """Return the model called `name` if it is small enough to train here, or else write a small one of its kind."""
    source = _find(name)
    if source is None:
        config = WITH_EXPERTS if layout.ep > 1 else PLAIN
        journal.left_out(
            f"The architecture of {name}: its config.json is not on this machine, so a {config['model_type']} model "
            "is used. Give a folder that has it with --model."
        )
    else:
        config = json.loads((source / "config.json").read_bytes())
    stages = layout.pp * layout.vpp
    if source and (text_part(config)["num_hidden_layers"] + spare_stages) % stages == 0:
        size = _parameter_count(source)
        if 0 < size <= LARGEST_AS_IT_IS and size * layout.dp * layout.cp <= MOST_PARAMETERS:
            return Model(source, config, is_real=True)
    # A vision tower may feed the first layers, and those must share the first stage with one more.
    feeds_first_layers = bool(flatten(config).get("vision_config.deepstack_visual_indexes"))
    layers_per_stage = 1 + int(feeds_first_layers) + min(spare_stages, 1)
    layers = max(architecture.kinds_of_layer(config), 2, layers_per_stage * stages - spare_stages)
    layers += -(layers + spare_stages) % stages
    folder = plan.current().shared / role
    if not folder.exists():
        _write(folder, source, config, layers, layout.tp)
    small = json.loads((folder / "config.json").read_text())
    for key, (old, new) in _differences(config if source else small, small).items():
        journal.changed(f"{role}.config.{key}", old, new)
    return Model(folder, small)


def _differences(old: Config, new: Config) -> dict[str, tuple[object, object]]:
    before, after = flatten(old), flatten(new)
    return {key: (value, after.get(key)) for key, value in before.items() if value != after.get(key)}


def _find(name: str) -> Path | None:
    """Return the folder with the model's config.json: `--model`, a local path, or the Hugging Face cache."""
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError, RuntimeError):  # neither a path nor a name on the Hub
        folder = Path(plan.current().model or name).expanduser()
        if (folder / "config.json").is_file():
            return folder.resolve()
        cached = try_to_load_from_cache(name, "config.json", plan.current().hub_cache)
        return Path(cached).parent if isinstance(cached, str) else None
    return None


def _parameter_count(folder: Path) -> int:
    """Return the number of parameters saved in the folder, or 0 if it lacks the weights or a tokenizer."""
    from safetensors import safe_open

    if not any(folder.glob("tokenizer*")):
        return 0
    files = (safe_open(file, "numpy") for file in folder.glob("*.safetensors"))
    return sum(math.prod(file.get_slice(name).get_shape()) for file in files for name in file.keys())  # noqa: SIM118


def config_and_class(folder: Path) -> tuple["PretrainedConfig", type["PreTrainedModel"]]:
    """Return the transformers config and the model class for a saved model, which may bring its own code."""
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    if class_name := getattr(config, "auto_map", {}).get("AutoModelForCausalLM"):
        return config, get_class_from_dynamic_module(class_name, folder)
    return config, getattr(transformers, config.architectures[0])


def _write(folder: Path, source: Path | None, config: Config, layers: int, tp: int) -> None:
    import torch
    import transformers

    special_tokens = ["<|im_start|>", "<|im_end|>", *VISION_TOKENS.values()]
    special_tokens += (
        token for family, tokens in FAMILY_TOKENS.items() if config["model_type"].startswith(family) for token in tokens
    )
    tokenizer = write_tokenizer(folder, CHAT, special_tokens)
    small = architecture.shrunk(
        config, layers, tp, {token: tokenizer.convert_tokens_to_ids(token) for token in special_tokens}
    )
    if plan.current().has_real_engine:  # verl's server leaves out rows without a token, and its trainer does not
        spare = (f"<|spare{index}|>" for index in range(text_part(small)["vocab_size"] - len(tokenizer)))
        write_tokenizer(folder, CHAT, [*special_tokens, *spare])
    if small["model_type"] in transformers.CONFIG_MAPPING:  # a model's own code often needs GPU packages
        small.pop("auto_map", None)
    for file in source.glob("*.py") if source and "auto_map" in small else ():
        shutil.copy(file, folder)
    (folder / "config.json").write_text(json.dumps(small, indent=2))
    built, model_class = config_and_class(folder)
    torch.manual_seed(0)
    model = model_class(built).float()
    # A new model's padding row is zero, where RMSNorm magnifies gradients a thousandfold and so hides all others.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=text_part(small)["initializer_range"])
    # Qwen3.5 is published with a layer's experts in one tensor, which transformers would split as it saves.
    model.save_pretrained(folder, save_original_format=small["model_type"] != "qwen3_5_moe")
    (folder / "config.json").write_text(json.dumps(small, indent=2))  # transformers has rewritten it in its own terms
    _add_prediction_layers(folder / "model.safetensors", text_part(small))
    if vision := small.get("vision_config"):
        _write_image_processor(folder, small["model_type"], vision)


def _add_prediction_layers(file: Path, text: Config) -> None:
    """Add the weights for multi-token prediction, which real checkpoints have and transformers' models leave out."""
    import torch
    from safetensors.torch import load_file, save_file

    weights, width, last = load_file(file), text["hidden_size"], text["num_hidden_layers"] - 1
    if text.get("mtp_num_hidden_layers"):
        layer, prefix, projection = "mtp.layers.0.", "mtp.", "fc"
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    elif text.get("num_nextn_predict_layers") and not any("mtp" in name for name in weights):
        layer = prefix = f"model.layers.{last + 1}."
        projection, norms = "eh_proj", ("enorm", "hnorm", "shared_head.norm")
        weights[f"{prefix}embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
        weights[f"{prefix}shared_head.head.weight"] = weights.get(
            "lm_head.weight", weights["model.embed_tokens.weight"]
        ).clone()
    else:
        return
    for name in list(weights):
        if match := re.search(rf"\.layers\.{last}\.(.*)", name):
            weights[layer + match[1]] = weights[name].clone()
    weights |= {f"{prefix}{norm}.weight": torch.ones(width) for norm in norms}
    weights[f"{prefix}{projection}.weight"] = text["initializer_range"] * torch.randn(width, 2 * width)
    save_file(weights, file, {"format": "pt"})


def _write_image_processor(folder: Path, model_type: str, vision: Config) -> None:
    """Write the settings of Qwen's image processor, such that it scales every image to a few tokens."""
    patch, merge = vision["patch_size"], vision["spatial_merge_size"]
    fewest, most = (tokens * (patch * merge) ** 2 for tokens in (1, 6))
    processor = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor"}.get(
        model_type, "Qwen3VLProcessor"
    )
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": processor}
    settings |= {"patch_size": patch, "merge_size": merge, "temporal_patch_size": vision["temporal_patch_size"]}
    sizes = {"min_pixels": fewest, "max_pixels": most, "size": {"shortest_edge": fewest, "longest_edge": most}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | sizes))
