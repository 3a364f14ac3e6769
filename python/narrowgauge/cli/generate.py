"""Generate text with a quantised model."""

from __future__ import annotations

import argparse
import sys
import time
from typing import Any

import torch

from narrowgauge.cli.models import (
    add_model_arguments,
    find_model,
    load_model,
    load_tokenizer,
    open_checkpoint,
    require_known_tokens,
)
from narrowgauge.cli.numbers import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--prompt", required=True, help="a user's message, if the model has a chat template")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, without the chat template")
    parser.add_argument("--max-tokens", type=positive, default=256, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--temperature", type=float, default=0, help="default: 0, the likeliest token each time"
    )
    parser.add_argument("--seed", type=int, default=0, help="for sampling (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    """Streams the text to stdout, and then prints the speed to stderr."""
    if not 0 <= args.temperature < float("inf"):
        raise ValueError(f"--temperature is {args.temperature}; it must be 0 or more")
    tokenizer = load_tokenizer(find_model(args, to_run=True))
    ids = _prompt_ids(tokenizer, args)
    if not ids.numel():
        raise ValueError(f"--prompt is {args.prompt!r}; it must hold at least one token")
    model = load_model(open_checkpoint(args, args.quantize_inputs), args)
    require_known_tokens(model, ids)

    sampling = (
        {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    )
    streamer = _TimedStreamer(tokenizer)
    torch.manual_seed(args.seed)
    ids = ids.to(model.device)
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=args.max_tokens,
        streamer=streamer,
        **sampling,
    )
    start, *tokens = streamer.times
    speed = f", {(len(tokens) - 1) / (tokens[-1] - tokens[0]):.1f} tokens/s" if len(tokens) > 1 else ""
    print(
        f"{ids.numel()} prompt tokens in {tokens[0] - start:.2f} s; {len(tokens)} new{speed} on {model.device}",
        file=sys.stderr,
    )
    return 0


def _prompt_ids(tokenizer: Any, args: argparse.Namespace) -> Any:
    if args.raw or not tokenizer.chat_template:
        return tokenizer(args.prompt, return_tensors="pt")["input_ids"]
    message = {"role": "user", "content": args.prompt}
    try:
        prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True, return_tensors="pt")
    except Exception as error:  # a template may raise anything
        raise ValueError(f"{args.model}: its chat template fails ({error}); --raw does without it") from error
    return prompt["input_ids"]


class _TimedStreamer:
    """Prints text as it comes, and notes when the prompt and each new token came."""

    def __init__(self, tokenizer: Any) -> None:
        import transformers

        self._printer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self._printer.put(tokens)

    def end(self) -> None:
        self._printer.end()
