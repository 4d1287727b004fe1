"""A back end of torch.distributed: import this, and call `init_process_group("pipeshard")`."""

import torch.distributed

from pipeshard.distributed.group import NAME, create_group

torch.distributed.Backend.register_backend(
    NAME, create_group, extended_api=True, devices=["cpu", "cuda"]
)
