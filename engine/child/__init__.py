"""An engine in a child process, behind the same protocol: it gets its own GPUs, and is restarted if it dies.

proxies ─ supervisor ─ process ─┤ channel ├─ host ─ the real engine
"""

from engine.child.proxies import load_encoder_in_child, load_engine_in_child

__all__ = ["load_encoder_in_child", "load_engine_in_child"]
