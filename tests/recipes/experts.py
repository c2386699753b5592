"""What the MoE recipe needs on a CPU, beyond the rehearsal."""

from rlpatch.core.imports import after_import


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
    after_import("rlpatch.rehearsal.cpu.sampler", lambda module: setattr(module.Sampler, "load", load_as_a_checkpoint))
