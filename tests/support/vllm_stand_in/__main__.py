"""The stand-in's command line, which is that of ``vllm serve``."""

import argparse
import asyncio
import threading

import torch
import uvicorn

from tests.support.vllm_stand_in.routes import Routes
from tests.support.vllm_stand_in.scheduler import Scheduler


def parse(words=None):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--api-key", nargs="+")
    parser.add_argument("--middleware", action="append", default=[])
    parser.add_argument("--served-model-name", nargs="+")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--logprobs-mode", default="raw_logprobs")
    parser.add_argument("--max-model-len", type=int, default=4096)
    parser.add_argument("--max-num-seqs", type=int, default=1024)
    parser.add_argument("--block-size", type=int, default=16)
    parser.add_argument("--num-gpu-blocks-override", type=int, default=1 << 16)
    parser.add_argument("--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True)
    for name in ("scale-out", "return-routed-experts", "prompt-tokens-details", "lora"):
        parser.add_argument(f"--enable-{name}", action="store_true")
    parser.add_argument("--tokens-only", action="store_true")
    parser.add_argument("--headless", action="store_true")
    return parser.parse_known_args(words)[0]


async def serve(arguments):
    scheduler = Scheduler(arguments)
    app = Routes(arguments, scheduler).app()
    settings = uvicorn.Config(app, arguments.host, arguments.port, log_level="warning", timeout_graceful_shutdown=1)
    tasks = [asyncio.create_task(each) for each in (uvicorn.Server(settings).serve(), scheduler.run())]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()


def main(words=None):
    arguments = parse(words)
    if arguments.headless:  # A later node of an engine that has several. It serves nothing.
        threading.Event().wait()
    torch.set_num_threads(1)
    asyncio.run(serve(arguments))


if __name__ == "__main__":
    main()
