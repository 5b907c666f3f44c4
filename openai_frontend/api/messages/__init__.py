from openai_frontend.api.routing import json_router

router = json_router("Anthropic")
from openai_frontend.api.errors import openai_error as error_body  # noqa
