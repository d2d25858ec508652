"""The plugin for vLLM, which `ROPE_KERNELS_PLUGIN=1` turns on. It registers subclasses of vLLM's own models."""

import logging

from torch_rope.integrations import _serving

__all__: list[str] = []

_SERIES = "0.36"
_ARCHITECTURES = (
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "Qwen3VLForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
    "MistralForCausalLM",
    "Ministral3ForCausalLM",
)
_log = logging.getLogger("vllm.rope_kernels")  # vLLM prints only its own loggers.


def _register() -> None:
    import vllm.envs

    if not _serving.is_release(vllm.__version__, _SERIES):
        _log.warning("rope-kernels leaves all to vLLM: the plugin is for %s, and this is %s", _SERIES, vllm.__version__)
        return
    # vLLM keys compiled code by these too. A fused model marks its own config, but a wrapper around it or a target
    # that it drafts for has another, by which vLLM may store the code of both.
    vllm.envs.environment_variables["ROPE_KERNELS_PLUGIN"] = lambda: "1"
    for architecture in _ARCHITECTURES:
        model = vllm.ModelRegistry.models[architecture]
        module = getattr(model, "module_name", "")
        if module.startswith("vllm."):
            # By name, because importing a model may start CUDA in a process that has yet to fork.
            vllm.ModelRegistry.register_model(architecture, f"{__name__}._models:{model.class_name}")
        elif not module.startswith(__name__):
            _log.warning("rope-kernels leaves %s to vLLM: another plugin has registered it", architecture)
