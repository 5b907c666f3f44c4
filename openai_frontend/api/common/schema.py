"""The request fields for sampling and constraints, which chat, completions, Responses and KServe share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from engine.constraints.regex import choice_regex
from openai_frontend.api.common.validation import WHOLE, Count, Integer, Items, Positive, Schema
from openai_frontend.errors import InvalidRequest, missing, unsupported
from openai_frontend.generation.job import Options, OutputFormat
from openai_frontend.models.json_text import parse_json

ANY_OBJECT = {"type": "object"}

TokenIds = Annotated[Items[int], Field(min_length=1)]
Prompts = (
    str
    | TokenIds
    | Annotated[Items[str], Field(min_length=1)]
    | Annotated[Items[TokenIds], Field(min_length=1)]
)

# Fields of OpenAI's, vLLM's and trtllm-serve's that would change the output, and that we do not have,
# each with the value at which it does nothing. Null, false and empty values do nothing either.
UNSUPPORTED: dict[str, object] = {
    "add_special_tokens": None,
    "allowed_token_ids": None,
    "audio": None,
    "bad_words": None,
    "chat_template": None,
    "documents": None,
    "echo": None,
    "guided_choice": None,
    "guided_grammar": None,
    "guided_json": None,
    "guided_regex": None,
    "length_penalty": 1,
    "logits_processors": None,
    "lora_request": None,
    "moderation": None,
    "no_repeat_ngram_size": 0,
    "prompt_embeds": None,
    "prompt_logprobs": None,
    "return_tokens_as_token_ids": None,
    "return_token_ids": None,
    "structural_tag": None,
    "suffix": None,
    "thinking_token_budget": None,
    "tools": None,
    "truncate_prompt_tokens": None,
    "typical_p": 1,
    "use_beam_search": None,
    "web_search_options": None,
}


def listed_prompts(prompts: Any) -> Sequence[str | list[int]]:
    """Any form of `Prompts` as a list of them."""
    is_one_prompt = isinstance(prompts, str) or isinstance(prompts[0], int)
    return [prompts] if is_one_prompt else list(prompts)


class StreamOptions(Schema):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = Field(None, description="Put the usage so far in every chunk.")


class NamedSchema(Schema):
    name: str | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="With false, keywords that cannot be enforced are dropped.")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(
        None, alias="schema", description="llama.cpp's place for the schema."
    )


class StructuredOutputs(Schema):
    """vLLM's constraints. Give one."""

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    grammar: str | None = Field(None, description="EBNF with a `root` rule.")
    structural_tag: Any = Field(None, description="Refused.")


class GenerationRequest(Schema):
    """Sampling that is left out, or null, takes the model's default."""

    model_config = ConfigDict(extra="allow")

    model: str
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Positive | None = None
    stop: str | Items[str] | None = None
    seed: Integer | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    response_format: ResponseFormat | None = None

    top_k: Annotated[int, Field(ge=-1), WHOLE] | None = Field(None, description="0 and -1 turn it off.")
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    min_tokens: Count | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Items[Count] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    structured_outputs: StructuredOutputs | None = None
    cache_salt: str | None = Field(
        None, description="Only requests with the same salt share cached prefixes."
    )

    def job_fields(self, **options: int | None) -> dict[str, Any]:
        """The shared fields of a `Job`, given the options that dialects spell differently."""
        self._refuse_unsupported()
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return {
            "model": self.model,
            "stop": stop or (),
            "include_stop": bool(self.include_stop_str_in_output),
            "skip_special_tokens": self.skip_special_tokens,
            "output_format": self._output_format(),
            "cache_salt": self.cache_salt,
            "options": Options(
                temperature=self.temperature,
                top_p=self.top_p,
                top_k=self.top_k,
                min_p=self.min_p,
                seed=self.seed,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                repetition_penalty=self.repetition_penalty,
                min_tokens=self.min_tokens,
                logit_bias=_by_token_id(self.logit_bias or {}),
                stop_token_ids=self.stop_token_ids,
                ignore_eos=self.ignore_eos,
                **options,
            ),
        }

    def _refuse_unsupported(self) -> None:
        extra = self.model_extra or {}
        if extra.get("include_reasoning") is False:
            raise unsupported("include_reasoning")
        if extra.get("best_of") not in (None, 1, self.n):
            raise unsupported("best_of")
        for name in extra.keys() & UNSUPPORTED.keys():
            value = extra[name]
            # An empty object still turns web search on, and zero still asks for prompt logprobs.
            empty = value is None or value is False or value in ("", [])
            if not empty and value != UNSUPPORTED[name]:
                advice = "Use `structured_outputs`." if name.startswith("guided_") else ""
                raise unsupported(name, advice)

    def _output_format(self) -> OutputFormat | None:
        formats = []
        if self.structured_outputs:
            formats += _structured_outputs(self.structured_outputs)
        if self.response_format and self.response_format.type != "text":
            formats.append(_response_format(self.response_format))
        if len(formats) > 1:
            raise InvalidRequest(
                "Give only one constraint, in `response_format` or in `structured_outputs`.",
                "structured_outputs",
            )
        return formats[0] if formats else None


def _by_token_id(biases: Mapping[str, float]) -> dict[int, float]:
    try:
        return {int(token): bias for token, bias in biases.items()}
    except ValueError:
        raise InvalidRequest("The keys of `logit_bias` must be token ids.", "logit_bias") from None


def _response_format(wanted: ResponseFormat) -> OutputFormat:
    if wanted.schema_ is not None and wanted.json_schema is None:
        return OutputFormat("json_schema", wanted.schema_)
    if wanted.type == "json_object":
        return OutputFormat("json_schema", ANY_OBJECT)
    if wanted.json_schema is None:
        raise missing("response_format.json_schema")
    schema = wanted.json_schema.schema_
    if schema is None:
        schema = ANY_OBJECT
    return OutputFormat("json_schema", schema, relaxed=wanted.json_schema.strict is False)


def _structured_outputs(wanted: StructuredOutputs) -> list[OutputFormat]:
    param = "structured_outputs"
    formats = []
    if wanted.json_ is not None:
        formats.append(OutputFormat("json_schema", _schema_of(wanted.json_), param))
    if wanted.json_object:
        formats.append(OutputFormat("json_schema", ANY_OBJECT, param))
    if wanted.regex is not None:
        formats.append(OutputFormat("regex", wanted.regex, param))
    if wanted.choice is not None:
        formats.append(OutputFormat("regex", choice_regex(wanted.choice), param))
    if wanted.grammar is not None:
        formats.append(OutputFormat("grammar", wanted.grammar, param))
    if wanted.structural_tag is not None:
        raise unsupported(f"{param}.structural_tag")
    return formats


def _schema_of(value: dict[str, Any] | str) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    try:
        schema = parse_json(value)
    except ValueError:
        schema = None
    if not isinstance(schema, dict):
        raise InvalidRequest("`structured_outputs.json` must be a JSON schema.", "structured_outputs.json")
    return schema


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class CompletionTokensDetails(BaseModel):
    reasoning_tokens: int


class CompletionUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails
