"""The PEFT reader gives each layer's rank and scale, and refuses the rest by name."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from engine import peft
from engine.errors import StartupError

DOWN = "base_model.model.model.layers.0.q_proj.lora_A.weight"
UP = "base_model.model.model.layers.0.q_proj.lora_B.weight"
SHAPES = {DOWN: (4, 16), UP: (24, 4)}


def save(folder, shapes=SHAPES, encoding="utf-8", **options):
    options = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | options
    (folder / peft.OPTIONS_FILE).write_text(json.dumps(options), encoding)
    save_file({key: np.zeros(shape, np.float32) for key, shape in shapes.items()}, folder / peft.WEIGHTS_FILE)
    return folder


def read(folder):
    with peft.refusing_adapter("mine", folder):
        return peft.adapted_layers(peft.read_options(folder), peft.read_shapes(folder))


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({}, 2),
        ({"encoding": "utf-8-sig", "bias": "none", "use_dora": False, "loftq_config": {}}, 2),
        ({"use_rslora": True}, 4),
        ({"r": 16, "rank_pattern": {"proj": 1, "q_proj": 4}, "alpha_pattern": {r"0\.q_proj": 2}}, 0.5),
    ],
)
def test_a_layer_has_its_rank_and_scale(tmp_path, options, scale):
    expected = peft.AdaptedLayer("model.layers.0.q_proj", DOWN, UP, 16, 24, 4, scale)
    assert read(save(tmp_path, **options)) == [expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"a_future_variant": {"on": True}}, "a_future_variant"),
        ({"r": 8}, "has rank 4, but adapter_config.json says 8"),
        ({"r": "4"}, "needs the numbers"),
        ({"rank_pattern": ["q_proj"]}, "rank_pattern must map"),
        ({"alpha_pattern": {"(": 2}}, "not a regular expression"),
        ({"shapes": {}}, "no weights"),
        ({"shapes": {DOWN: (4, 16)}}, "lora_B.weight is missing"),
        ({"shapes": SHAPES | {"lm_head.weight": (2, 2)}}, "it holds lm_head.weight"),
    ],
)
def test_anything_else_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(StartupError, match=f"^The adapter mine .*{message}"):
        read(save(tmp_path, **options))


@pytest.mark.parametrize("name", [peft.OPTIONS_FILE, peft.WEIGHTS_FILE])
def test_a_file_that_is_cut_short_or_missing_is_named(tmp_path, name):
    file = save(tmp_path) / name
    file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(StartupError, match=f"^The adapter mine .*{name}"):
        read(tmp_path)
    file.unlink()
    with pytest.raises(StartupError, match=f"it has no {name}"):
        read(tmp_path)


def test_reading_imports_no_torch(tmp_path):
    code = "import sys; from engine import peft; peft.read_shapes(sys.argv[1]); print('torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, save(tmp_path)], text=True)
    assert output.strip() == "False"
