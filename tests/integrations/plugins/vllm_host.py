"""vLLM's own models, caches and Triton attention on a CPU, built by the steps that its worker takes."""

import json
from pathlib import Path
from unittest import mock

import torch
import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


class Interpreted(Platform):
    """vLLM's CPU platform has another attention and another compiler. This one keeps those of a GPU."""

    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, *_, **__):
        return selected_backend.get_path()

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def opaque_attention_op(cls):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "vllm.v1.worker.gpu_worker.Worker"


vllm.platforms.current_platform = Interpreted()

from vllm import distributed, plugins  # noqa: E402
from vllm.config import VllmConfig, set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.model_loader import utils as loading  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402
from vllm.v1.attention.backend import CommonAttentionMetadata  # noqa: E402
from vllm.v1.core import kv_cache_planning  # noqa: E402
from vllm.v1.kv_cache_layout import KVCacheLayout  # noqa: E402
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs  # noqa: E402
from vllm.v1.worker.utils import allocate_kv_cache, bind_kv_cache_to_layers  # noqa: E402

from tests.integrations.plugins.common import PAGE, PAGES, randomise  # noqa: E402


def start(folder):
    plugins.load_general_plugins()
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()


def configure(folder, hf_config, **arguments):
    Path(folder, "config.json").write_text(json.dumps(hf_config))
    defaults = {"dtype": "float32", "attention_backend": "TRITON_ATTN", "enforce_eager": True, "block_size": PAGE}
    sizes = {"max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 4}
    return EngineArgs(str(folder), skip_tokenizer_init=True, **defaults | sizes | arguments).create_engine_config()


def _stock_architecture(model_config, registered=loading.get_model_architecture):
    """A wrapper asks again, for its language model."""
    model_class, name = registered(model_config)
    return next(each for each in model_class.__mro__ if each.__module__.startswith("vllm.")), name


class Served:
    """The model that vLLM's registry gives for a config, or with `plugin=False` the one that it would have given."""

    def __init__(self, config, plugin=True):
        architecture = loading.get_model_architecture if plugin else _stock_architecture
        with (
            mock.patch.object(loading, "get_model_architecture", architecture),
            set_default_torch_dtype(config.model_config.dtype),
        ):
            self.model = randomise(loading.initialize_model(config))
        self.config = config
        self.layers = [each for each in self.model.modules() if hasattr(each, "rotary_emb") and hasattr(each, "attn")]
        self.names = [layer.attn.layer_name for layer in self.layers]

    def allocate(self, layout="LBNHC"):
        self.config.cache_config.kv_cache_layout = layout
        with self.current():
            groups = kv_cache_planning.get_kv_cache_groups(self.config, get_kv_cache_layer_configs(self.config))
            plan = kv_cache_planning.get_kv_cache_config_from_groups(self.config, groups, PAGES)
            self.caches = allocate_kv_cache(plan, torch.device("cpu"), KVCacheLayout[layout])
            bind_kv_cache_to_layers(self.caches, self.config.compilation_config.static_forward_context)
            builder = self.layers[0].attn.attn_backend.get_builder_cls()
            self.builder = builder(
                groups[0].kv_cache_specs[self.names[0]], self.names, self.config, torch.device("cpu")
            )
        return self

    def current(self):
        return set_current_vllm_config(self.config)

    def profiling(self):
        return set_forward_context(None, self.config)

    def running(self, step, slots):
        starts = torch.tensor([0, *step.new], dtype=torch.int32).cumsum(0, dtype=torch.int32)
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=torch.tensor(step.lengths, dtype=torch.int32),
            num_reqs=len(step.new),
            num_actual_tokens=sum(step.new),
            max_query_len=max(step.new),
            max_seq_len=max(step.lengths),
            block_table_tensor=step.pages,
            slot_mapping=slots,
        )
        metadata = dict.fromkeys(self.names, self.builder.build(0, common))
        return set_forward_context(metadata, self.config, slot_mapping=dict.fromkeys(self.names, slots))
