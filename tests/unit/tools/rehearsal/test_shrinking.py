"""Sizes shrink, and features stay."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from rlpatch.tools.rehearsal.shrink import architecture
from rlpatch.tools.rehearsal.shrink.sizes import MICRO_BATCH, NAMES, Batch, Parallelism, token_budget

size = st.sampled_from([1, 2, 4, 8])


@given(size, size, size, size, size, st.sampled_from([1, 2]))
def test_a_layout_keeps_each_kind_of_parallelism_and_still_fits(dp, tp, pp, cp, ep, etp):
    full = Parallelism(dp * tp * pp * cp, tp, pp, cp, ep, etp)
    assume(full.fits)
    small = full.shrunk()
    assert small.fits
    assert small.ranks <= min(full.ranks, 16)
    for kind in (*NAMES, "dp"):
        assert (getattr(small, kind) > 1) == (getattr(full, kind) > 1), kind


@given(st.integers(1, 64), st.sampled_from([1, 2, 4]), st.booleans())
def test_a_batch_keeps_its_groups_and_its_mini_batches(samples, dp, has_several_steps):
    batch = Batch.shrunk(samples, 64, 64 * (1 + 3 * has_several_steps), dp)
    assert (batch.samples > 1) == (samples > 1)
    assert batch.whole == batch.mini * (1 + has_several_steps)
    assert batch.mini * batch.samples % (2 * MICRO_BATCH * dp) == 0


@pytest.mark.parametrize(
    ("tokens", "cp", "expected"), [(8000, (1, 1), 200), (80_000, (1, 1), 250), (2000, (1, 1), 50), (1000, (4, 2), 50)]
)
def test_a_token_budget_holds_as_many_of_the_longest_rows_as_it_did_even_if_too_few(tokens, cp, expected):
    assert token_budget(tokens, 4000, 100, cp) == expected


def test_an_architecture_keeps_its_kinds_of_layer_its_ties_and_its_grouped_heads():
    text = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    text |= {"layer_types": ["linear_attention"] * 31 + ["full_attention"], "num_experts": 256, "q_lora_rank": None}
    full = {"text_config": text, "vision_config": {"depth": 27}, "tie_word_embeddings": True, "image_token_id": 151655}
    small = architecture.shrunk(full, architecture.kinds_of_layer(full), 1, {"<|image_pad|>": 260})
    assert small["text_config"]["layer_types"] == ["linear_attention", "full_attention"]
    assert [small["text_config"][key] for key in ("num_attention_heads", "num_key_value_heads")] == [4, 2]
    assert [small["text_config"][key] for key in ("num_experts", "q_lora_rank")] == [4, None]
    assert (small["vision_config"], small["tie_word_embeddings"], small["image_token_id"]) == ({"depth": 2}, True, 260)
