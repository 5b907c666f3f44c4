from openai_frontend.api.routing import json_router

router = json_router("OpenAI")
