"""Followers sit in a broadcast while the driver's event loop waits for a request."""

import asyncio

import torch
import torch.distributed as dist


async def next_request(inbox):
    return await inbox.get()


async def serve():
    inbox = asyncio.Queue()
    for i in range(3):
        inbox.put_nowait(i)
    while True:
        if inbox.empty():
            print("FAULT", flush=True)
        dist.broadcast_object_list([await next_request(inbox)], src=0)
        dist.all_reduce(torch.ones(8))


def main():
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        asyncio.run(serve())
    while True:
        dist.broadcast_object_list([None], src=0)
        dist.all_reduce(torch.ones(8))


main()
