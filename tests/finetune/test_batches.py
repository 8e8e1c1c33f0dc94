"""Which rows each step takes, and how they are packed and stored."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import labkit
from labkit.finetune.data import batches, store
from labkit.finetune.data.encoding import Tokens


@given(st.lists(st.integers(1, 20), min_size=1, max_size=40))
def test_packing_keeps_every_example_whole(lengths):
    packs = batches.pack(lengths, 20)
    sizes = [sum(lengths[index] for index in members) for members in packs]
    assert sorted(index for members in packs for index in members) == list(range(len(lengths)))
    assert max(sizes) <= 20 and sum(size <= 10 for size in sizes) <= 1


def test_packing_looks_past_the_first_thousand_rows():
    assert len(batches.pack([15] * 1000 + [5] * 1000, 20)) == 1000


@given(st.integers(1, 50), st.integers(1, 9), st.integers(1, 30))
def test_the_data_cycles_evenly(rows, batch, steps):
    counts = Counter(batches.order(rows, batch, steps, 0))
    assert counts.total() == batch * steps and max(counts.values()) - min(counts[i] for i in range(rows)) <= 1


def test_no_held_out_slip_is_trained_on():
    assert not {chat[-1]["content"] for chat in labkit.training_examples()} & {
        chat[-1]["content"] for chat in labkit.held_out_examples(128)
    }


@pytest.mark.parametrize("vocabulary", [300, 150_000])
def test_rows_come_back_from_the_store(vocabulary, tmp_path):
    rng = np.random.default_rng(0)
    examples = [Tokens(rng.integers(vocabulary, size=n), rng.random(n) < 0.5) for n in rng.integers(1, 9, size=2100)]
    store.write(tmp_path / "a", iter(examples), vocabulary)
    rows = store.Rows(tmp_path / "a")
    assert [rows[i] for i in range(len(rows))] == [tokens.as_row() for tokens in examples]
