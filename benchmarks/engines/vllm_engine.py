"""vLLM, with its scheduler and its model in this process."""

from typing import Any

from vllm import LLM, SamplingParams

from benchmarks.engines import workload
from benchmarks.engines.probe import Probe


class Engine:
    def __init__(self, folder: str, model: workload.Model, options: dict[str, Any]) -> None:
        settings = {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "max_model_len": workload.CONTEXT,
            "max_num_seqs": workload.MOST_SEQUENCES,
            "max_num_batched_tokens": workload.LONGEST_PROMPT,
            "compilation_config": {"cudagraph_capture_sizes": list(workload.GRAPH_SIZES)},
            "kv_cache_memory_bytes": model.cache_bytes,
            "gpu_memory_utilization": 0.05,  # With the cache's size given, this is only what must be free at the start.
        }
        self._llm = LLM(folder, **settings | options)
        (self._probe,) = self._llm.apply_model(Probe)

    def probe(self, method: str) -> Any:
        return getattr(self._probe, method)()

    def forget(self) -> None:
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM has kept its prefix cache")

    def generate(self, prompts: list[list[int]], count: int, **options: Any) -> list[Any]:
        sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, **options)
        return self._llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)

    def log_probabilities(self, prompts: list[list[int]], count: int) -> list[float]:
        """Those of the forced token, from before it is forced."""
        results = self.generate(prompts, count, allowed_token_ids=[workload.FORCED_TOKEN], logprobs=0)
        return [step[workload.FORCED_TOKEN].logprob for result in results for step in result.outputs[0].logprobs]
