"""The ends of turn that are found in vendors' real templates."""

import pytest

from tests.support.templates import template_names, template_text

# By how a template's name starts. The longest start that matches counts.
ENDS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "gemma4_v2": ["<turn|>"],
    "gemma4_v6": ["<turn|>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "lfm2": ["<|im_end|>"],
    "llama3": ["<|eot_id|>"],
    "llava": ["</s>"],
    "mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "nemotron": ["<|im_end|>"],
    "olmo3": ["</s>", "<|im_end|>"],
    "phi3": ["<|end|>"],
    "phi4": ["<|im_end|>"],
    "phi4_mini": ["<|end|>"],
    "qwen": ["<|im_end|>"],
    "smollm2": ["<|im_end|>"],
    "smolvlm": ["<end_of_utterance>"],
}
QUICK = {"gptoss", "glm4_7", "gemma4", "inkling", "olmo3_think", "phi3", "smolvlm", "deepseekv3_v5", "qwen3"}


def ends(model):
    return model.template.learned.turn_ends


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in template_names()],
)
def test_real_templates(model, name):
    family = max((start for start in ENDS if name.startswith(start)), key=len)
    assert ends(model(name)) == ENDS[family]


def test_harmonys_end_of_message_never_ends_a_reply(model):
    assert ends(model(template_text("gptoss").replace("<|return|>", "<|end|>"))) == ["<|call|>"]


def test_a_template_of_plain_text_has_none(model):
    assert ends(model("<s>{% for m in messages %}{{ m.role }}: {{ m.content }}<b>\n{% endfor %}")) == []
