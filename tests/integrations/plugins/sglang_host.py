"""SGLang's own attention layers, cache pool and Triton attention on a CPU. Only the runner that holds them is ours."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from sglang.srt import plugins
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models import llama, llama_eagle3, qwen3, qwen3_moe
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from transformers import LlamaConfig

from tests.integrations.plugins.common import CONFIG, HEADS, HIDDEN, KV_HEADS, PAGE, PAGES, WIDTH, randomise

LAYERS = {
    "qwen3": qwen3.Qwen3Attention,
    "qwen3_moe": qwen3_moe.Qwen3MoeAttention,
    "llama": llama.LlamaAttention,
}


def start(folder):
    """Returns the config of a model."""
    plugins.load_plugins()
    publish(ServerArgs(model_path="dummy", device="cpu"), role="test", ranks=SpawnRanks(world_rank=0))
    parallel_state.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
    parallel_state.initialize_model_parallel(backend="gloo")
    named = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    Path(folder, "config.json").write_text(json.dumps(CONFIG | named))
    return ModelConfig(str(folder))


class Served:
    """The second layer of a model, with the plugin's hook or without."""

    def __init__(self, config, family, plugin=True, dtype=torch.float32, backend="triton", pool=None, **options):
        options |= {"head_dim": WIDTH, "rms_norm_eps": 1e-6} if "qwen3" in family else {}
        options |= {"config": config.hf_config} if family != "qwen3" else {}
        with set_default_torch_dtype(dtype):
            layer = LAYERS[family](hidden_size=HIDDEN, num_heads=HEADS, num_kv_heads=KV_HEADS, layer_id=1, **options)
        self.layer = randomise(layer)
        self.forward = layer if plugin else type(layer).forward.__wrapped__.__get__(layer)

        pool = {"class": MHATokenToKVPool, "dtype": dtype} | (pool or {})
        sizes = {"size": (PAGES - 1) * PAGE, "page_size": PAGE, "head_num": KV_HEADS, "head_dim": WIDTH, "layer_num": 2}
        self.pool = pool.pop("class")(**sizes, **pool, device="cpu", enable_memory_saver=False)
        self.runner = SimpleNamespace(
            model_config=config,
            device="cpu",
            gpu_id=0,
            page_size=PAGE,
            kv_cache_dtype=self.pool.dtype,
            token_to_kv_pool=self.pool,
            token_to_kv_pool_allocator=TokenToKVPoolAllocator(self.pool.size, self.pool.dtype, "cpu", self.pool, False),
            req_to_token_pool=ReqToTokenPool(size=2, row_width=2 * PAGE, device="cpu", enable_memory_saver=False),
            sliding_window_size=None,
            is_draft_worker=False,
            spec_algorithm=SpeculativeAlgorithm.NONE,
            decode_num_tokens_per_req=lambda: 1,
        )
        ModelRunner.init_runner_ids(self.runner)
        self.backend = ATTENTION_BACKENDS[backend](self.runner)

    def batch(self, step, padding=0):
        """Padding has slot 0."""
        self.runner.req_to_token_pool.req_to_token[:2] = step.every_slot
        lengths = torch.tensor(step.lengths)
        batch = ForwardBatch(
            forward_mode=ForwardMode.DECODE if step.new == (1, 1) else ForwardMode.EXTEND,
            batch_size=2,
            input_ids=torch.zeros(sum(step.new) + padding, dtype=torch.int64),
            req_pool_indices=torch.arange(2),
            seq_lens=lengths,
            seq_lens_cpu=lengths,
            seq_lens_sum=sum(step.lengths),
            out_cache_loc=torch.nn.functional.pad(step.slots(), (0, padding)),
            positions=step.positions(padding=padding),
        )
        self.runner.runner_ids.bind_own_plan(batch)
        batch.extend_prefix_lens, batch.extend_prefix_lens_cpu = torch.tensor(step.cached), list(step.cached)
        batch.extend_seq_lens, batch.extend_seq_lens_cpu = torch.tensor(step.new), list(step.new)
        batch.extend_num_tokens = batch.global_num_token_non_padded_cpu = sum(step.new)
        self.backend.init_forward_metadata(batch)
        return batch

    def running(self):
        return forward_context(ForwardContext(attn_backend=self.backend))


class Drafting(Served):
    """A whole EAGLE-3 draft of two layers, which reuses Llama's attention with another projection."""

    def __init__(self, config):
        super().__init__(config, "llama")
        self.model = randomise(llama_eagle3.LlamaModel(LlamaConfig(**CONFIG)))

    @torch.no_grad()
    def draft(self, step):
        batch = self.batch(step)
        batch.spec_info = SimpleNamespace(hidden_states=step.hidden().repeat(1, 3))  # three of the target's layers
        with self.running():
            return self.model(None, step.positions(), batch, input_embeds=step.hidden().flip(1))[0]
