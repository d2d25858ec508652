"""SGLang, which keeps its scheduler and its model in a process of their own."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from sglang.srt.entrypoints import engine
from sglang.srt.managers import scheduler
from sglang.srt.managers.io_struct import RpcReqOutput

from benchmarks.engines import workload
from benchmarks.engines.probe import Probe

_SCORED_TOKENS = range(workload.FORCED_TOKEN + 1, workload.FORCED_TOKEN + 33)
_probe_of = functools.cache(Probe)


def _answer(self: Any, request: Any) -> Any:
    result = getattr(_probe_of(self.tp_worker.model_runner.model), request.method)()
    Path(request.parameters["path"]).write_text(json.dumps(result))  # A reply carries no result.
    return RpcReqOutput(success=True, message="")


def _run_scheduler(*args: Any, **options: Any) -> None:
    scheduler.Scheduler.handle_rpc_request = _answer
    scheduler.run_scheduler_process(*args, **options)


class _Probed(engine.Engine):  # type: ignore[misc]
    run_scheduler_process_func = staticmethod(_run_scheduler)


class Engine:
    def __init__(self, folder: str, model: workload.Model, options: dict[str, Any]) -> None:
        settings = {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "sampling_backend": "pytorch",
            "grammar_backend": "none",
            "context_length": workload.CONTEXT,
            "max_running_requests": workload.MOST_SEQUENCES,
            "chunked_prefill_size": workload.LONGEST_PROMPT,
            "cuda_graph_config": {"decode": {"bs": list(workload.GRAPH_SIZES)}, "prefill": {"bs": [16, 32, 64, 512]}},
            "max_total_tokens": workload.CACHE_TOKENS,
            "mem_fraction_static": 0.95,  # Less would count the other engines against this one's cache.
            "sleep_on_idle": True,
            "random_seed": 0,
            "log_level": "info",
        }
        self._engine = _Probed(model_path=folder, **settings | options)
        self._result = Path(folder, "result.json")

    def probe(self, method: str) -> Any:
        self._engine.collective_rpc(method, path=str(self._result))
        return json.loads(self._result.read_text())

    def forget(self) -> None:
        # `Engine.flush_cache` would fail if the scheduler were still in the step that it runs ahead.
        if not self._engine.loop.run_until_complete(self._engine.tokenizer_manager.flush_cache(timeout_s=10)).success:
            raise RuntimeError("SGLang has kept its prefix cache")

    def generate(self, prompts: list[list[int]], count: int, bias: Any = None, **options: Any) -> list[Any]:
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True, "logit_bias": bias}
        return self._engine.generate(input_ids=prompts, sampling_params=sampling, **options)

    def log_probabilities(self, prompts: list[list[int]], count: int) -> list[float]:
        """SGLang reports them after the bias that forces a token, so these are among other tokens."""
        bias = {str(workload.FORCED_TOKEN): 30.0}
        results = self.generate(prompts, count, bias, return_logprob=True, token_ids_logprob=list(_SCORED_TOKENS))
        steps = [step for result in results for step in result["meta_info"]["output_token_ids_logprobs"]]
        return torch.tensor([[token[0] for token in step] for step in steps]).log_softmax(1).flatten().tolist()
