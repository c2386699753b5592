"""A config.json for each model that upstream's example scripts name, with its public architecture.

One size stands for a family, since a rehearsal shrinks every size anyway.
"""

import json
import re


def decoder(kind, name, hidden, inner, layers, heads, groups, vocabulary, **rest):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": groups, "max_position_embeddings": 32768}
    usual = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e6, "tie_word_embeddings": False}
    usual |= {"attention_dropout": 0.0, "initializer_range": 0.02, "torch_dtype": "bfloat16", "use_cache": True}
    return {"model_type": kind, "architectures": [name], **sizes, **usual, "bos_token_id": 1, "eos_token_id": 2, **rest}


def with_vision(kind, name, text, vision):
    inner = {key: value for key, value in text.items() if key != "architectures"} | {"model_type": f"{kind}_text"}
    outer = {"model_type": kind, "architectures": [name], "tie_word_embeddings": text["tie_word_embeddings"]}
    return {**outer, **MARKS, "text_config": inner, "vision_config": vision | {"model_type": kind}}


TIED = {"tie_word_embeddings": True}
MARKS = {f"{kind}_token_id": 151652 + n for n, kind in enumerate(("vision_start", "vision_end", "image", "video"))}
QWEN2 = decoder("qwen2", "Qwen2ForCausalLM", 3584, 18944, 28, 28, 4, 152064, use_sliding_window=False)
QWEN3 = decoder("qwen3", "Qwen3ForCausalLM", 4096, 12288, 36, 32, 8, 151936, head_dim=128, attention_bias=False)
ROUTED = {"decoder_sparse_step": 1, "mlp_only_layers": [], "router_aux_loss_coef": 0.001}
QWEN3_MOE = decoder("qwen3_moe", "Qwen3MoeForCausalLM", 2048, 6144, 48, 32, 4, 151936, head_dim=128, **ROUTED)
QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
QWEN3_MOE |= {"attention_bias": False}
QWEN2_MOE = decoder("qwen2_moe", "Qwen2MoeForCausalLM", 2048, 5632, 24, 16, 16, 151936, norm_topk_prob=False, **ROUTED)
QWEN2_MOE |= {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
QWEN2_MOE |= {"shared_expert_intermediate_size": 5632}
LLAMA = decoder("llama", "LlamaForCausalLM", 4096, 11008, 30, 32, 32, 102400, rope_theta=1e4)

SIGMOID_EXPERTS = {"n_shared_experts": 1, "norm_topk_prob": True, "first_k_dense_replace": 1, "attention_bias": False}
SIGMOID_EXPERTS |= {"n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "moe_layer_freq": 1}
MOONLIGHT = decoder(
    "deepseek_v3", "DeepseekV3ForCausalLM", 2048, 11264, 27, 16, 16, 163840, **SIGMOID_EXPERTS, **LATENT
)
MOONLIGHT |= {"n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "q_lora_rank": None}
MOONLIGHT |= {"routed_scaling_factor": 2.446, "aux_loss_alpha": 0.001, "seq_aux": True, "num_nextn_predict_layers": 0}
DEEPSEEK_V2_LITE = MOONLIGHT | {"model_type": "deepseek_v2", "architectures": ["DeepseekV2ForCausalLM"]}
DEEPSEEK_V2_LITE |= {"scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False}
YARN = {"type": "yarn", "factor": 40.0, "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
# verl's scripts tell their users to take out the prediction layer and the FP8 settings.
DEEPSEEK_V3 = MOONLIGHT | {
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "q_lora_rank": 1536,
}
DEEPSEEK_V3 |= {"num_attention_heads": 128, "num_key_value_heads": 128, "n_routed_experts": 256, "vocab_size": 129280}
DEEPSEEK_V3 |= {"num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "first_k_dense_replace": 3}
DEEPSEEK_V3 |= {"routed_scaling_factor": 2.5, "rope_scaling": YARN | {"original_max_position_embeddings": 4096}}
GLM_FLASH = MOONLIGHT | {"model_type": "glm4_moe_lite", "architectures": ["Glm4MoeLiteForCausalLM"], "q_lora_rank": 768}
GLM_FLASH |= {"num_hidden_layers": 47, "num_experts_per_tok": 4, "num_nextn_predict_layers": 1, "vocab_size": 154880}
GLM_AIR = decoder("glm4_moe", "Glm4MoeForCausalLM", 4096, 10944, 46, 96, 8, 151552, head_dim=128, **SIGMOID_EXPERTS)
GLM_AIR |= {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "attention_bias": True}
GLM_AIR |= {"partial_rotary_factor": 0.5, "routed_scaling_factor": 1.0, "use_qk_norm": False}
GLM_AIR |= {"num_nextn_predict_layers": 1}
HY3 = decoder("hy_v3", "HYV3ForCausalLM", 4096, 13312, 80, 64, 8, 120832, head_dim=128, first_k_dense_replace=1)
HY3 |= {"num_experts": 192, "num_experts_per_tok": 8, "num_shared_experts": 1, "moe_intermediate_size": 1536}
HY3 |= {"router_scaling_factor": 2.826, "num_nextn_predict_layers": 1}
DEEPSEEK_V4 = decoder("deepseek_v4", "DeepseekV4ForCausalLM", 4096, 2048, 43, 64, 1, 129280, head_dim=512)
DEEPSEEK_V4 |= {"n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048, "q_lora_rank": 1024}
DEEPSEEK_V4["rope_scaling"] = YARN | {"factor": 16.0, "original_max_position_embeddings": 65536}

NEMOTRON = decoder("nemotron", "NemotronForCausalLM", 3072, 9216, 32, 24, 8, 256000, hidden_act="relu2", norm_eps=1e-5)
NEMOTRON |= {"partial_rotary_factor": 0.5, "head_dim": 128}
NEMOTRON_H = decoder("nemotron_h", "NemotronHForCausalLM", 3136, 12544, 42, 40, 8, 131072, head_dim=128)
NEMOTRON_H |= {"hybrid_override_pattern": "M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-", "mlp_hidden_act": "relu2"}
NEMOTRON_H |= {"mamba_num_heads": 96, "mamba_head_dim": 80, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4}
NEMOTRON_H_MOE = NEMOTRON_H | {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"}
NEMOTRON_H_MOE |= {"num_hidden_layers": 52, "n_routed_experts": 128, "num_experts_per_tok": 6, "n_shared_experts": 1}
NEMOTRON_H_MOE |= {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712, "norm_topk_prob": True}
NEMOTRON_H_MOE |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5}

QWEN2_5_TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "hidden_act": "silu"}
QWEN2_5_TOWER |= {"patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2, "window_size": 112}
QWEN2_5_TOWER |= {"out_hidden_size": 3584, "fullatt_block_indexes": [7, 15, 23, 31], "tokens_per_second": 2}
QWEN2_5_VL = QWEN2 | {"model_type": "qwen2_5_vl", "architectures": ["Qwen2_5_VLForConditionalGeneration"], **MARKS}
QWEN2_5_VL |= {"vision_config": QWEN2_5_TOWER, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
QWEN3_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "in_channels": 3}
QWEN3_TOWER |= {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "out_hidden_size": 4096}
QWEN3_TOWER |= {"num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24]}
QWEN3_TOWER |= {"hidden_act": "gelu_pytorch_tanh"}
MROPE = {"rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}}
QWEN3_VL = with_vision("qwen3_vl", "Qwen3VLForConditionalGeneration", QWEN3 | MROPE, QWEN3_TOWER)
QWEN3_VL_MOE = with_vision("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", QWEN3_MOE | MROPE, QWEN3_TOWER)

DELTA = {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
DELTA |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "full_attention_interval": 4}
DELTA |= {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8, "num_hidden_layers": 32}
DELTA |= {"attn_output_gate": True, "mtp_num_hidden_layers": 1, "vocab_size": 248320, "rope_theta": 1e7}
DELTA["rope_parameters"] = MROPE["rope_scaling"] | {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
DELTA["rope_parameters"] |= {"rope_theta": 1e7}
SHALLOW_TOWER = QWEN3_TOWER | {"deepstack_visual_indexes": []}
QWEN3_5, QWEN3_5_TIED = (
    with_vision("qwen3_5", "Qwen3_5ForConditionalGeneration", QWEN3 | DELTA | tied, SHALLOW_TOWER)
    for tied in ({}, TIED)
)
SHARED = {"num_experts": 256, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
QWEN3_5_MOE = with_vision(
    "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", QWEN3_MOE | DELTA | SHARED, SHALLOW_TOWER
)

MIMO = decoder("mimo", "MiMoForCausalLM", 4096, 11008, 36, 32, 8, 151680, head_dim=128, num_nextn_predict_layers=1)
MIMO |= {"attention_bias": True, "use_sliding_window": False}
MIMO["auto_map"] = {"AutoConfig": "modeling_mimo.MiMoConfig", "AutoModelForCausalLM": "modeling_mimo.MiMoForCausalLM"}
# transformers has no MiMo. It is Qwen2, with one more layer that predicts the token after next.
MIMO_CODE = """
from torch import nn
from transformers.models.qwen2 import Qwen2Config, modeling_qwen2 as qwen2


class MiMoConfig(Qwen2Config):
    model_type = "mimo"


class MiMoForCausalLM(qwen2.Qwen2ForCausalLM):
    config_class = MiMoConfig

    def __init__(self, config):
        super().__init__(config)
        layers = [qwen2.Qwen2DecoderLayer(config, 0) for _ in range(config.num_nextn_predict_layers)]
        for layer in layers:
            layer.input_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
            for name in ("token_layernorm", "hidden_layernorm", "final_layernorm"):
                setattr(layer, name, qwen2.Qwen2RMSNorm(config.hidden_size))
        self.model.mtp_layers = nn.ModuleList(layers)
"""
# By the model's name, or failing that the script's. The first match counts.
MODELS = {
    r"qwen3[._]?[56].*a\d+b": QWEN3_5_MOE,
    r"qwen3[._]?[56]-0\.8b": QWEN3_5_TIED,
    r"qwen3[._]?[56]": QWEN3_5,
    r"qwen3.vl.*a\d+b": QWEN3_VL_MOE,
    r"qwen3.vl": QWEN3_VL,
    r"qwen2.5.vl.3b": QWEN2_5_VL | TIED,
    r"qwen2.5.vl": QWEN2_5_VL,
    r"qwen3.*a\d+b": QWEN3_MOE,
    r"qwen3-(0\.6|4)b": QWEN3 | TIED,
    r"qwen3": QWEN3,
    r"qwen1.5.moe": QWEN2_MOE,
    r"qwen2.5-3b": QWEN2 | TIED,
    r"qwen2": QWEN2,
    r"deepseek.v4": DEEPSEEK_V4,
    r"deepseek.v3|671b": DEEPSEEK_V3,
    r"deepseek-v2-lite": DEEPSEEK_V2_LITE,
    r"deepseek-llm": LLAMA,
    r"moonlight": MOONLIGHT,
    r"glm-4.7-flash": GLM_FLASH,
    r"glm-4.5": GLM_AIR,
    r"hy3": HY3,
    r"mimo": MIMO,
    r"nemotron-3.*a\d+b": NEMOTRON_H_MOE,
    r"nemotron-3": NEMOTRON_H,
    r"nemotron-mini": NEMOTRON,
}


def write(names, folder):
    """Returns the folder, or None if none of the names is of a model that is known here."""
    found = (config for name in names for pattern, config in MODELS.items() if re.search(pattern, name.lower()))
    if (config := next(found, None)) is None:
        return None
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if config is MIMO:
        (folder / "modeling_mimo.py").write_text(MIMO_CODE)
    return str(folder)
