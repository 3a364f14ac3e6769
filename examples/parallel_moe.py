"""Run one MoE layer of a checkpoint across processes, split in three ways, and compare the results.

Each rank reads only its own slice. Tokens and routing are random. With a GPU for each rank it uses NCCL, and
otherwise gloo on the CPU.

    torchrun --nproc-per-node 2 examples/parallel_moe.py FOLDER_OR_HUB_ID
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist

import narrowgauge as ng
from narrowgauge import checkpoint
from narrowgauge.parallel import ExpertParallelMoE, TensorParallelMoE

# Slices of I round their hidden activations to FP8 in other groups, which moves a result by a few percent.
LARGEST_DIFFERENCE = 0.1


def join_world() -> torch.device:
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="an FP8 or int4 checkpoint with routed experts")
    parser.add_argument("--layer", help="such as model.layers.3.mlp.experts; by default, the first")
    parser.add_argument("--tokens", type=int, default=16, help="for each rank")
    parser.add_argument("--top-k", type=int, default=2)
    args = parser.parse_args()

    model = checkpoint.open(args.model)
    name = args.layer or next((layer.name for layer in model.layers() if layer.kind == "experts"), None)
    if name is None:
        parser.error(f"{args.model} has no quantised experts")
    device = join_world()
    rank, world = dist.get_rank(), dist.get_world_size()
    slices = model.experts(name, device=device, tensor_parallel=(rank, world))
    whole_experts = model.experts(name, device=device, expert_parallel=(rank, world))

    count, hidden, _ = slices.down.shape
    torch.manual_seed(0)  # every rank makes the same batch
    x = torch.randn(world * args.tokens, hidden).to(device, torch.bfloat16)
    weights, ids = ng.route(torch.randn(len(x), count).to(device), args.top_k)

    # Tensor parallelism takes the whole batch on every rank; expert parallelism, each rank's own tokens.
    own = slice(rank * args.tokens, (rank + 1) * args.tokens)
    baseline = TensorParallelMoE(slices, None)(x, weights, ids)[own].float()
    differences = []
    for mode in ("normal", "low_latency"):
        layer = ExpertParallelMoE(whole_experts, None, mode, max_tokens=args.tokens, max_top_k=args.top_k)
        out = layer(x[own], weights[own], ids[own])
        differences.append(((out - baseline).norm() / baseline.norm()).item())
        print(
            f"rank {rank} on {device}: {whole_experts.down.shape[0]} of the {count} experts of {name}; "
            f"{mode} mode is {differences[-1]:.1%} from tensor parallelism\n",
            end="",  # one write, so that the ranks' lines do not mix
        )
    dist.destroy_process_group()
    return 0 if all(difference < LARGEST_DIFFERENCE for difference in differences) else 1


if __name__ == "__main__":
    sys.exit(main())
