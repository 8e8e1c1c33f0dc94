"""A config.json whose numbers no model could have."""

import json

import pytest

from labkit import planner


@pytest.mark.parametrize("key", ["hidden_size", "num_key_value_heads", "max_position_embeddings", "sliding_window"])
@pytest.mark.parametrize("digits", [30, 400, 5000])
def test_an_absurd_integer_in_a_config_is_refused(key, digits, tmp_path, cli):
    text = json.dumps(planner.config_of("Qwen3-8B") | {key: "NUMBER"}).replace('"NUMBER"', "9" * digits)
    (tmp_path / "config.json").write_text(text)
    status, _, error = cli("plan", tmp_path / "config.json")
    assert status == 2 and len(error) < 400 and (key in error or "thousands of digits" in error)
