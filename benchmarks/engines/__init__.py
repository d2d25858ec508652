"""The plugins in live engines: `python -m benchmarks.engines {vllm,sglang}`."""
