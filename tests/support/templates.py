"""The real chat templates that trl ships, found without importing it."""

from importlib.metadata import distribution
from pathlib import Path

# One or more for each format of tool call.
TOOL_TEMPLATES = (
    *("llama3_1", "llama3_2", "mistral_medium_3_5", "mistral_large_4"),
    *("qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507"),
    *("qwen3_coder", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"),
    *("nemotron_3_nano", "nemotron_3_super", "nemotron_3_ultra", "nemotron_3_5_lightning"),
    *("deepseekv3", *(f"deepseekv3_v{number}" for number in range(2, 7)), "deepseekv4_1_flash"),
    *("glm4moe", "glm4_7", "glm5", "glm5_1", "glm5_2", "glm5_3", "glm5_3_v2"),
    *("glm5_3_flash", "glm5_3_flash_v2", "glm5_3_flash_v3"),
    *("gptoss", "gemma4", *(f"gemma4_v{number}" for number in range(2, 11))),
)


def template_folder():
    return Path(distribution("trl").locate_file("trl/chat_templates"))


def template_names():
    """Every vendor's template, without trl's own edits for training."""
    return sorted(path.stem for path in template_folder().glob("*.jinja") if "training" not in path.stem)


def template_path(name):
    return template_folder() / f"{name}.jinja"


def template_text(name):
    return template_path(name).read_text(encoding="utf-8")
