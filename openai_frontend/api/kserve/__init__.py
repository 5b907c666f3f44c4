from openai_frontend.api.routing import json_router

router = json_router("KServe")
from openai_frontend.api.errors import openai_error as error_body  # noqa
from contextlib import asynccontextmanager


@asynccontextmanager
async def grpc_server(services):
    yield None
