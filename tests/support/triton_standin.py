"""A gRPC server on loopback that has the tensors and habits of Triton's language-model backends.

Behind them stands a toy model that strings common words together and obeys every sampling option. Tensors go
through tritonclient's serialisers, not ours. To run it as a process that can be killed:

    python -m tests.support.triton_standin KIND PORT TOKENIZER_JSON
"""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache

import grpc
import numpy as np
from tokenizers import Tokenizer
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor, triton_to_np_dtype

EOS = 2
WORDS = " no the a river old mill and runs past green fields it meets open sea on through until said she he"

# Each tensor is NAME:TYPE, then its dims if they are not [1]. A star marks a required input. These are the
# tensors of each config.pbtxt, less those for images, drafts, LoRA, prompt tuning and metrics.
SAMPLING = """temperature:FP32 repetition_penalty:FP32 min_tokens:INT32 presence_penalty:FP32
    frequency_penalty:FP32 seed:UINT64 end_id:INT32 pad_id:INT32 beam_width:INT32 num_return_sequences:INT32
    return_log_probs:BOOL return_context_logits:BOOL return_generation_logits:BOOL
    return_num_input_tokens:BOOL return_num_output_tokens:BOOL exclude_input_in_output:BOOL
    guided_decoding_guide_type:BYTES guided_decoding_guide:BYTES"""
SCORES = "cum_log_probs:FP32:-1 output_log_probs:FP32:-1,-1 num_input_tokens:INT32 num_output_tokens:INT32"
PIPELINE = (
    f"""*text_input:BYTES *max_tokens:INT32 bad_words:BYTES:-1 stop_words:BYTES:-1 top_k:INT32 top_p:FP32
    length_penalty:FP32 stream:BOOL embedding_bias_words:BYTES:-1 embedding_bias_weights:FP32:-1
    {SAMPLING}""",
    f"text_output:BYTES:-1 {SCORES}",
)
TENSORS = {
    "tokens": (
        f"""input_ids:INT32:-1 *input_lengths:INT32 *request_output_len:INT32 stop_words_list:INT32:2,-1
        bad_words_list:INT32:2,-1 embedding_bias:FP32:-1 runtime_top_k:INT32 runtime_top_p:FP32
        len_penalty:FP32 stop:BOOL streaming:BOOL {SAMPLING}""",
        f"output_ids:INT32:-1,-1 sequence_length:INT32:-1 {SCORES}",
    ),
    "ensemble": PIPELINE,
    "bls": PIPELINE,
    "llmapi": (
        """*text_input:BYTES:-1 streaming:BOOL sampling_param_best_of:INT32 sampling_param_temperature:FP32
        sampling_param_top_k:INT32 sampling_param_top_p:FP32 sampling_param_frequency_penalty:FP32
        sampling_param_presence_penalty:FP32 sampling_param_max_tokens:INT32 sampling_param_stop:BYTES:-1
        sampling_param_seed:UINT64 sampling_param_exclude_input_from_output:BOOL return_finish_reason:BOOL
        return_stop_reason:BOOL return_cumulative_logprob:BOOL stop:BOOL""",
        "text_output:BYTES:-1 finish_reason:BYTES:-1 stop_reason:BYTES:-1 cumulative_logprob:FP32:-1",
    ),
    "vllm": (
        """*text_input:BYTES image:BYTES:-1 stream:BOOL sampling_parameters:BYTES exclude_input_in_output:BOOL
        return_finish_reason:BOOL return_cumulative_logprob:BOOL return_logprobs:BOOL
        return_num_input_tokens:BOOL return_num_output_tokens:BOOL""",
        """text_output:BYTES:-1 finish_reason:BYTES:-1 cumulative_logprob:FP32:-1 logprobs:BYTES:-1
        num_input_tokens:UINT32 num_output_tokens:UINT32:-1""",
    ),
    "preprocessing": ("*QUERY:BYTES *REQUEST_OUTPUT_LEN:INT32", "INPUT_ID:INT32:-1"),
    "postprocessing": ("*TOKENS_BATCH:INT32:-1,-1 *SEQUENCE_LENGTH:INT32:-1", "OUTPUT:BYTES:-1"),
}
KINDS = {  # the name that each has upstream
    "tokens": "tensorrt_llm",
    "ensemble": "ensemble",
    "bls": "tensorrt_llm_bls",
    "llmapi": "tensorrt_llm",
    "vllm": "vllm_model",
}


@dataclass
class Model:
    kind: str
    inputs: dict  # name -> (datatype, dims, required)
    outputs: dict
    decoupled: bool = False
    parameters: dict = field(default_factory=dict)
    state: str = "READY"

    @property
    def batch(self):
        return [] if self.kind in ("llmapi", "vllm") else [-1]


def repository(kind, *, decoupled=True, without=(), **parameters):
    """The models that a server of this kind holds, less the tensors named in `without`."""

    def model(kind, decoupled=False, **defaults):
        tensors = [{}, {}]
        for table, words in zip(tensors, TENSORS[kind], strict=True):
            for word in words.split():
                name, datatype, dims = [*word.lstrip("*").split(":"), "1"][:3]
                if name not in without:
                    table[name] = (datatype, [int(size) for size in dims.split(",")], word[0] == "*")
        own = {key: parameters.get(key, value or "${" + key + "}") for key, value in defaults.items()}
        return Model(kind, *tensors, decoupled, own)

    if kind in ("llmapi", "vllm"):
        return {KINDS[kind]: model(kind, decoupled)}
    models = {
        "preprocessing": model("preprocessing", add_special_tokens=None),
        "postprocessing": model("postprocessing", skip_special_tokens=None),
        "tensorrt_llm": model(
            "tokens", decoupled, guided_decoding_backend=None, exclude_input_in_output=None
        ),
    }
    if kind == "ensemble":
        models["ensemble"] = model(kind)
    if kind == "bls":
        models["tensorrt_llm_bls"] = model(
            kind, decoupled, accumulate_tokens="true", tensorrt_llm_model_name=None
        )
    return models


@dataclass
class Options:
    """The toy model's options, under vLLM's names. Like vLLM's, it refuses any other."""

    max_tokens: int = 16
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: tuple = ()
    logit_bias: dict = field(default_factory=dict)
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True


@cache
def load_tokenizer(path):
    return Tokenizer.from_file(path)


def sample(words, prompt, output, options, end_id, random):
    logits = dict(
        zip(words, np.random.default_rng((prompt + output)[-3:]).normal(size=len(words)), strict=True)
    )
    for token, bias in options.logit_bias.items():
        logits[token] = logits.get(token, -50.0) + bias
    for token in logits.keys() & {*prompt, *output}:
        logits[token] *= options.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        logits[token] -= options.presence_penalty * (token in output)
        logits[token] -= options.frequency_penalty * output.count(token)
    if len(output) < options.min_tokens:
        for token in (end_id, *options.stop_token_ids):
            logits.pop(token, None)
    ranked = sorted(logits, key=logits.get, reverse=True)[: options.top_k or None]
    if options.temperature == 0:
        return ranked[0]
    odds = np.exp((np.array([logits[token] for token in ranked]) - logits[ranked[0]]) / options.temperature)
    odds *= (odds >= options.min_p) & (np.cumsum(odds) - odds < options.top_p * odds.sum())
    return int(random.choice(ranked, p=odds / odds.sum()))


class StandIn(service_pb2_grpc.GRPCInferenceServiceServicer):
    def __init__(self, models, tokenizer_file, *, port=0, pace=0.003):
        self.models, self.port, self.pace = models, port, pace
        self.tokenizer = load_tokenizer(str(tokenizer_file))
        self.script = None  # text to say in place of the toy model's, followed by EOS
        self.failure = None  # an error to send after the first response
        self.requests = []  # each one's inputs
        self.active = []  # an entry for each request that is being computed
        self.awake = threading.Event()  # clear it, and the server hangs with its connections open
        self.awake.set()
        self.start()

    @property
    def url(self):
        return f"127.0.0.1:{self.port}"

    def start(self):
        self.server = grpc.server(ThreadPoolExecutor(32))
        service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(self, self.server)
        self.port = self.server.add_insecure_port(self.url)
        self.server.start()

    def stop(self, grace=0):
        self.awake.set()
        self.server.stop(grace).wait()

    def ServerReady(self, request, context):
        return service_pb2.ServerReadyResponse(ready=all(m.state == "READY" for m in self.models.values()))

    def ModelReady(self, request, context):
        self.awake.wait()
        model = self.models.get(request.name)
        return service_pb2.ModelReadyResponse(ready=bool(model and model.state == "READY"))

    def RepositoryIndex(self, request, context):
        models = [{"name": name, "version": "1", "state": m.state} for name, m in self.models.items()]
        return service_pb2.RepositoryIndexResponse(models=models)

    def ModelMetadata(self, request, context):
        model = self.models[request.name]
        inputs, outputs = (
            [
                {"name": name, "datatype": kind, "shape": model.batch + dims}
                for name, (kind, dims, _) in t.items()
            ]
            for t in (model.inputs, model.outputs)
        )
        return service_pb2.ModelMetadataResponse(name=request.name, inputs=inputs, outputs=outputs)

    def ModelConfig(self, request, context):
        model = self.models[request.name]
        config = model_config_pb2.ModelConfig(name=request.name, max_batch_size=64 * len(model.batch))
        config.model_transaction_policy.decoupled = model.decoupled
        for name, (datatype, dims, required) in model.inputs.items():
            data_type = "TYPE_" + datatype.replace("BYTES", "STRING")
            config.input.add(name=name, data_type=data_type, dims=dims, optional=not required)
        for key, value in model.parameters.items():
            config.parameters[key].string_value = value
        for step in ("preprocessing", "tensorrt_llm", "postprocessing") if model.kind == "ensemble" else ():
            config.ensemble_scheduling.step.add(model_name=step, model_version=-1)
        return service_pb2.ModelConfigResponse(config=config)

    def ModelStreamInfer(self, requests, context):
        for request in requests:
            self.active.append(request.id)
            try:
                for outputs in self.infer(request):
                    self.awake.wait()
                    if not context.is_active():
                        return
                    if outputs is not None:
                        yield self.response(request, outputs)
                        if self.failure:
                            raise ValueError(self.failure)
            except (ValueError, TypeError) as error:  # errors travel inside the stream, which stays open
                yield service_pb2.ModelStreamInferResponse(error_message=str(error))
            finally:
                self.active.pop()

    def infer(self, request):
        model = self.models.get(request.model_name)
        if model is None or model.state != "READY":
            raise ValueError(f"Request for unknown model: '{request.model_name}' has no available versions")
        given = {}
        for tensor, raw in zip(request.inputs, request.raw_input_contents, strict=True):
            datatype, dims, _ = model.inputs.get(tensor.name, (None, [], None))
            shape = model.batch + dims
            fits = len(shape) == len(tensor.shape) and all(
                a in (-1, b) for a, b in zip(shape, tensor.shape, strict=True)
            )
            if tensor.datatype != datatype or not fits:
                raise ValueError(
                    f"unexpected inference input '{tensor.name}' {tensor.datatype} {tensor.shape}"
                )
            if datatype == "BYTES":
                values = [item.decode() for item in deserialize_bytes_tensor(raw)]
            else:
                values = np.frombuffer(raw, triton_to_np_dtype(datatype)).tolist()
            given[tensor.name] = values[0] if dims == [1] else values
        if missing := {name for name, (*_, required) in model.inputs.items() if required} - given.keys():
            raise ValueError(f"expected inputs {missing}")
        if unknown := {output.name for output in request.outputs} - model.outputs.keys():
            raise ValueError(f"unexpected inference output {unknown}")
        decoupled = self.models["tensorrt_llm"].decoupled if model.kind == "ensemble" else model.decoupled
        streaming = given.get("stream") or given.get("streaming")
        if streaming and not decoupled:
            raise ValueError("Streaming is only supported in decoupled mode.")
        self.requests.append(given)
        run = {"tokens": self.run_tokens, "llmapi": self.run_llmapi, "vllm": self.run_vllm}
        return run.get(model.kind, self.run_pipeline)(model, given, streaming)

    def response(self, request, outputs):
        model = self.models[request.model_name]
        response = service_pb2.ModelInferResponse(model_name=request.model_name, id=request.id)
        for name in [output.name for output in request.outputs] or model.outputs:
            if outputs.get(name) is not None:
                datatype = model.outputs[name][0]
                array = np.array(outputs[name], triton_to_np_dtype(datatype))
                response.outputs.add(name=name, datatype=datatype, shape=array.shape)
                raw = serialize_byte_tensor(array).item() if datatype == "BYTES" else array.tobytes()
                response.raw_output_contents.append(raw)
        return service_pb2.ModelStreamInferResponse(infer_response=response)

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def generate(self, prompt, options, end_id):
        """Yields the output so far, and why it has ended, if it has."""
        if options.top_p <= 0:
            raise ValueError("top_p must be in (0, 1]")
        words, output = list(dict.fromkeys(self.encode(WORDS))), []
        random = np.random.default_rng(options.seed)
        script = iter(() if self.script is None else [*self.encode(self.script), EOS])
        while True:
            time.sleep(self.pace)
            token = next(script, None)
            output.append(sample(words, prompt, output, options, end_id, random) if token is None else token)
            stopped = output[-1] == end_id or output[-1] in options.stop_token_ids
            reason = "stop" if stopped else "length" if len(output) >= options.max_tokens else None
            yield list(output), reason
            if reason:
                return

    def execute(self, prompt, given, streaming, end_id, **named):
        """TensorRT-LLM's executor. Yields each response's ids, and None for a step with no response."""
        shared = ("temperature", "presence_penalty", "frequency_penalty", "repetition_penalty", "min_tokens")
        named |= {name: given[name] for name in shared if name in given}
        top_k, top_p = named.pop("top_k") or 0, named.pop("top_p")
        options = Options(
            seed=given.get("seed", 0), top_k=top_k or int(not top_p), top_p=top_p or 1.0, **named
        )
        always = self.models["tensorrt_llm"].parameters["exclude_input_in_output"] == "true"
        echo = [] if given.get("exclude_input_in_output", always) else prompt
        for output, reason in self.generate(prompt, options, end_id):
            kept = output[:-1] if output[-1] == end_id else output
            yield kept[len(output) - 1 :] if streaming else echo + kept if reason else None

    def run_tokens(self, model, given, streaming):
        stops, bias = given.get("stop_words_list", []), np.array(given.get("embedding_bias", []))
        if stops[len(stops) // 2 :] != list(range(1, len(stops) // 2 + 1)):
            raise ValueError("Invalid format for word list.")
        if bias.size not in (0, self.tokenizer.get_vocab_size()):
            raise ValueError("The embedding bias shape is not as expected.")
        for ids in self.execute(
            given["input_ids"][: given["input_lengths"]],
            given,
            streaming,
            given.get("end_id"),
            max_tokens=given["request_output_len"],
            top_k=given.get("runtime_top_k"),
            top_p=given.get("runtime_top_p"),
            stop_token_ids=stops[: len(stops) // 2],
            logit_bias={int(token): bias[token] for token in bias.nonzero()[0]},
        ):
            yield None if ids is None else {"output_ids": [[ids]], "sequence_length": [[len(ids)]]}

    def run_pipeline(self, model, given, streaming):
        skip, so_far = self.models["postprocessing"].parameters["skip_special_tokens"] != "false", []
        for ids in self.execute(
            self.encode(given["text_input"]),
            given,
            streaming,
            given.get("end_id", EOS),
            max_tokens=given["max_tokens"],
            top_k=given.get("top_k"),
            top_p=given.get("top_p"),
            stop_token_ids=[self.encode(word)[-1] for word in given.get("stop_words", ())],
        ):
            so_far += ids or []
            shown = so_far if model.parameters.get("accumulate_tokens") == "true" else ids
            count = [[len(ids or ())]] if given.get("return_num_output_tokens") else None
            text = None if ids is None else self.tokenizer.decode(shown, skip)
            yield None if ids is None else {"text_output": [text], "num_output_tokens": count}

    def run_llmapi(self, model, given, streaming):
        prompt = self.encode(given["text_input"][0])
        named = {
            n: given[key]
            for n in ("temperature", "top_k", "top_p")
            if (key := f"sampling_param_{n}") in given
        }
        options = Options(given.get("sampling_param_max_tokens", 32), **named or {"temperature": 0})
        echo = [] if given.get("sampling_param_exclude_input_from_output") else prompt
        for output, reason in self.generate(prompt, options, EOS):
            told = [str(reason)] if given.get("return_finish_reason") else None
            outputs = {"text_output": [self.tokenizer.decode(echo + output, True)], "finish_reason": told}
            yield outputs if streaming or reason else None

    def run_vllm(self, model, given, streaming):
        options, sent = Options(**json.loads(given.get("sampling_parameters", "{}"))), 0
        echo = "" if given.get("exclude_input_in_output", streaming) else given["text_input"]
        prompt = self.encode(given["text_input"])
        for output, reason in self.generate(prompt, options, None if options.ignore_eos else EOS):
            text = self.tokenizer.decode(
                output[:-1] if reason == "stop" else output, options.skip_special_tokens
            )
            text = echo + (text if reason else text.rstrip("\ufffd"))
            told = [str(reason)] if given.get("return_finish_reason") else None
            yield {"text_output": [text[sent:]], "finish_reason": told} if streaming or reason else None
            sent = len(text) if streaming else 0


if __name__ == "__main__":
    standin = StandIn(repository(sys.argv[1]), sys.argv[3], port=int(sys.argv[2]), pace=0.01)
    print(standin.port, flush=True)
    sys.stdin.read()  # until whoever started it has gone
    standin.stop()
