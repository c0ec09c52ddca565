"""Broadcasts a folder's weights to two workers with vLLM's own client, store and packing. Its arguments are URL FOLDER.

gloo stands in for NCCL, as in tests/support/trainer_groups.py.
"""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from vllm.distributed.device_communicators.pynccl_wrapper import ncclUniqueId
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.nccl_common import build_worker_init_payload
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferUpdateInfo
from vllm.distributed.weight_transfer.packed_tensor import chunks, dtype_name

from rolltap._wire.process_groups import TorchGroup

BUFFER_BYTES = 5001

url, folder = sys.argv[1:]
client, thread = HTTPVLLMWeightSyncClient(url), ThreadPoolExecutor(1)
host, port = (listener := socket.create_server(("127.0.0.1", 0))).getsockname()
rendezvous = SimpleNamespace(master_address=host, master_port=port, world_size=3)
payload = build_worker_init_payload(rendezvous, packed=True, packed_buffer_size_bytes=BUFFER_BYTES)
joining = thread.submit(client.init_weight_transfer_engine, payload)
meeting = StatelessProcessGroup.create(host, port, 0, 3, listen_socket=listener)
meeting.broadcast_obj(ncclUniqueId.from_buffer_copy(str(port).encode().rjust(128)), 0)
(group := TorchGroup(torch.device("cpu"))).join(meeting.store, "nccl", 0, 3, host)
joining.result()

names, values = zip(*load_file(f"{folder}/model.safetensors").items(), strict=True)
info = NCCLWeightTransferUpdateInfo(
    list(names), [dtype_name(each.dtype) for each in values], [list(each.shape) for each in values]
)
client.start_weight_update()
receiving = thread.submit(client.update_weights, asdict(info))
for chunk in chunks(((each.shape, each.dtype) for each in values), BUFFER_BYTES):
    buffer = torch.zeros(chunk.nbytes, dtype=torch.uint8)
    for position, start, end, offset in chunk.pieces:
        buffer[offset : offset + end - start] = values[position].flatten().view(torch.uint8)[start:end]
    group.broadcast(buffer, 0)
receiving.result()
client.finish_weight_update("sent")
client.shutdown_weight_transfer_engine()
group.close()
