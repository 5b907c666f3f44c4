"""The settings of the KServe v2 listeners."""

from dataclasses import dataclass

from openai_frontend.settings.option import option


@dataclass(frozen=True, kw_only=True)
class KServeSettings:
    """KServe v2"""

    enable_kserve_frontends: bool = option(False, "also serve KServe v2, over HTTP and gRPC")
    kserve_http_port: int = option(8000, "its HTTP port", "PORT", minimum=0, maximum=65535)
    kserve_grpc_port: int = option(8001, "its gRPC port", "PORT", minimum=0, maximum=65535)
