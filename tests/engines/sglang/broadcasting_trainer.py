"""Broadcasts a folder's weights to two workers with SGLang's own group and bucket. Its arguments are URL FOLDER."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import requests
from safetensors.torch import load_file
from sglang.srt.utils.process_group import init_custom_process_group
from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket
from torch import distributed

url, folder = sys.argv[1:]
thread = ThreadPoolExecutor(1)


def post(path, **body):
    return thread.submit(lambda: requests.post(url + path, json=body, timeout=120).raise_for_status())


def announce(tensors, **fields):
    names, dtypes, shapes = zip(*((name, str(each.dtype), list(each.shape)) for name, each in tensors), strict=True)
    return post("/update_weights_from_distributed", names=names, dtypes=dtypes, shapes=shapes, **fields)


distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
host, port = (listener := socket.create_server(("127.0.0.1", 0))).getsockname()
joining = post(
    "/init_weights_update_group", master_address=host, master_port=port, rank_offset=1, world_size=3, backend="gloo"
)
# What init_method="tcp://..." makes, except that it would listen on every address.
store = distributed.TCPStore(host, port, 3, is_master=True, master_listen_fd=listener.detach())
name = "weight_update_group"
group = init_custom_process_group(
    "gloo", store=distributed.PrefixStore(name, store), world_size=3, rank=0, group_name=name
)
joining.result()

first, *rest = load_file(f"{folder}/model.safetensors").items()
post("/begin_weight_update").result()
receiving = announce([first])
distributed.broadcast(first[1], 0, group=group)
receiving.result()
receiving = announce(rest, load_format="flattened_bucket", weight_version="sent")
distributed.broadcast(FlattenedTensorBucket(rest).get_flattened_tensor(), 0, group=group)
receiving.result()
post("/end_weight_update").result()
post("/destroy_weights_update_group").result()
distributed.destroy_process_group()
