"""What the MoE recipes need on a CPU, beyond the rehearsal."""

from rlpatch.core.imports import after_import

DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"  # verl requires it of this family's tokenizer


def write_tiny_deepseek(folder):
    """DeepSeek-V2-Lite's architecture: latent attention with plain queries, YaRN, shared experts, one dense layer."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([DEEPSEEK_END], special_tokens=True)
    tokenizer.save_pretrained(folder)

    config = AutoConfig.for_model(
        "deepseek_v2",
        vocab_size=320,
        hidden_size=64,
        intermediate_size=128,
        moe_intermediate_size=32,
        num_hidden_layers=3,
        first_k_dense_replace=1,
        num_attention_heads=4,
        initializer_range=0.1,
        n_routed_experts=4,
        n_shared_experts=2,
        num_experts_per_tok=2,
        n_group=1,
        topk_group=1,
        q_lora_rank=None,
        kv_lora_rank=16,
        qk_nope_head_dim=16,
        qk_rope_head_dim=8,
        v_head_dim=16,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
        rope_scaling={"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 64},
        max_position_embeddings=2560,
    )
    AutoModelForCausalLM.from_config(config).float().save_pretrained(folder)


def _plain_deepseek_layers(bridge):
    from megatron.bridge.models.conversion.param_mapping import AutoMapping
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.mlp import MLPSubmodules
    from megatron.core.transformer.moe.experts import TEGroupedMLP
    from megatron.core.transformer.spec_utils import ModuleSpec

    from rlpatch.rehearsal.cpu.layers import CausalAttention, GroupedLinear

    def block_spec(config, use_transformer_engine=None, vp_stage=None):
        block = megatrons_own(config, use_transformer_engine=False, normalization="RMSNorm", vp_stage=vp_stage)
        for layer in block.layer_specs:
            layer.submodules.self_attention.submodules.core_attention = CausalAttention
        grouped = MLPSubmodules(linear_fc1=GroupedLinear, linear_fc2=GroupedLinear)
        mlp = block.layer_specs[-1].submodules.mlp  # which all the MoE layers share
        mlp.submodules.experts = ModuleSpec(TEGroupedMLP, submodules=grouped)
        return block

    megatrons_own, bridge.get_gpt_decoder_block_spec = bridge.get_gpt_decoder_block_spec, block_spec
    multi_latent_attention.TELinear = type("TELinear", (), {})  # it is None here, yet given to isinstance
    AutoMapping.register_module_type("GroupedLinear", "row")


def _split_by_lists(dispatcher):
    """Megatron converts the sizes only as it moves them off a GPU."""
    all_to_all = dispatcher.all_to_all

    def with_lists(group, tokens, *sizes, **options):
        return all_to_all(group, tokens, *(each if each is None else each.tolist() for each in sizes), **options)

    dispatcher.all_to_all = with_lists


def load_as_a_checkpoint(sampler, weights):
    """Exports name each expert, as checkpoints do. transformers stacks them as it loads."""
    model = sampler._model
    loaded, problems = type(model).from_pretrained(
        None, config=model.config, state_dict=dict(weights), output_loading_info=True
    )
    assert not any(problems.values()), problems
    model.load_state_dict(loaded.state_dict())


def install():
    after_import("megatron.core.transformer.moe.token_dispatcher", _split_by_lists)
    after_import("megatron.bridge.models.deepseek.deepseek_v2_bridge", _plain_deepseek_layers)
    after_import("rlpatch.rehearsal.cpu.sampler", lambda module: setattr(module.Sampler, "load", load_as_a_checkpoint))
