import os

from .._standin.profile import OLD, with_fields


@with_fields("lora_name", "lora_int_id")
class LoRARequest:
    def __post_init__(self):
        if OLD and not os.path.exists(self.lora_path):
            raise ValueError(f"lora_path ({self.lora_path}) does not exist.")

    adapter_id = property(lambda self: self.lora_int_id)
    name = property(lambda self: self.lora_name)
    path = property(lambda self: self.lora_path)
    ckpt_source = property(lambda self: self.lora_ckpt_source)
