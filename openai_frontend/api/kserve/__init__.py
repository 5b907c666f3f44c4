"""KServe v2, as Triton speaks it: one core, and two thin transports.

The core is `catalog` (what is served) and `inference`, which reads tensors by `signatures` and makes jobs
through `options`. HTTP is `routes`, `http` and `bodies`. gRPC is `listener` and the `grpc_*` modules.
"""

from openai_frontend.api.kserve.bodies import error_body
from openai_frontend.api.kserve.listener import check_grpc, grpc_server
from openai_frontend.api.kserve.routes import ROUTERS

__all__ = ["ROUTERS", "check_grpc", "error_body", "grpc_server"]
