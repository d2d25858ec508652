"""torchtitan's own `parallelize` on two CPU processes, stock beside overridden. Run it under torchrun."""

import functools
import warnings
from unittest import mock

import spmd_types as spmd
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import parallelism_context
from torchtitan.distributed.activation_remat import DefaultActivationRematConfig

from tests import interpreter
from tests.integrations.torchtitan import models
from tests.runtime.torch_side import spy

TENSOR = {"tensor_parallel_degree": 2, "enable_sequence_parallel": False}
# The model, how it is split, and whether torchtitan checks SPMD types.
CASES = [
    ("qwen3", TENSOR, False),
    ("qwen3", TENSOR | {"enable_sequence_parallel": True}, False),
    ("qwen3", TENSOR | {"enable_sequence_parallel": True}, True),
    ("qwen3", {"data_parallel_shard_degree": 2}, False),
    ("llama3", TENSOR, True),
    ("deepseek_v3", TENSOR, True),
    ("muse_glimmer", TENSOR, True),
]


@functools.cache
def context_of(tensor_ranks):
    """One for each shape of mesh, since FSDP tells equal meshes apart and DTensor's caches do not."""
    return parallelism_context.ParallelismContext.from_config(
        ParallelismConfig(tensor_parallel_degree=tensor_ranks),
        parallelism_context.DistributedTopology(world_size=2),
        dump_folder="",
    )


def step(config, parallelism, typechecking):
    context = context_of(parallelism.tensor_parallel_degree)
    context.enable_sequence_parallel = parallelism.enable_sequence_parallel

    def parallelize(model):
        model.parallelize(
            parallelism_context=context,
            training=TrainingConfig(mixed_precision_param="float32"),
            parallelism=parallelism,
            local_compile_regions=[],
            activation_remat=DefaultActivationRematConfig(),
            dump_folder="",
        )
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo has no other.

    with context.activate_spmd():
        model = models.built(config, parallelize)
    tokens = torch.arange(models.LENGTH) * 7 + (0 if context.tp_enabled else dist.get_rank())
    batch = {"input": tokens, "labels": tokens.clone(), "positions": models.POSITIONS.clone()}
    with context.activate_spmd():
        tokens, _, options, _ = model.preprocess_inputs(batch, parallelism_context=context, parallelism=parallelism)
    with context.activate_spmd(typechecking=typechecking):
        out = model(tokens, **options)
        with spmd.no_typecheck():
            found = models.with_gradients(out, model)
    return {name: each if name == "out" else each.full_tensor() for name, each in found.items()}


def main():
    dist.init_process_group("gloo")
    interpreter.hasten()
    warnings.filterwarnings("error", "rope-kernels")  # A sharded norm must still join the rotation.
    for name, split, typechecking in CASES:
        parallelism = ParallelismConfig(**split)
        wanted = step(models.debug_config(name, 1, **split), parallelism, typechecking)
        with spy.launches() as found:
            got = step(models.overridden(models.debug_config(name, 1, **split)), parallelism, typechecking)
        models.assert_same(got, wanted)
        assert len(spy.rotations(found)) == 3  # Forward, recomputed, and backward.
        if dist.get_rank() == 0:
            print(name, split, "matches", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with models.attention_on_a_cpu(), mock.patch.object(parallelism_context, "device_type", "cpu"):
        main()
