# The server on NVIDIA's TensorRT-LLM release image. This file has not been built: see docs/tensorrt-llm.md.
ARG TRTLLM_VERSION=1.2.1
FROM nvcr.io/nvidia/tensorrt-llm/release:${TRTLLM_VERSION}

# Such as "[tracing,redis]".
ARG EXTRAS=""

# pip keeps each installed package that satisfies our ranges, so TensorRT-LLM's own pins stay as they are.
COPY . /tmp/source
RUN python3 -m pip install --no-cache-dir "/tmp/source${EXTRAS}" && rm -rf /tmp/source

ENV OPENAI_FRONTEND_HOST=0.0.0.0 \
    OPENAI_FRONTEND_ENGINE=tensorrt-llm \
    TRTLLM_NO_USAGE_STATS=1
EXPOSE 9000

# The base image's entry point stays, because it sets up CUDA. Give the whole command to `docker run`.
CMD ["openai-frontend", "serve", "--help"]
