"""Reading Hugging Face configs, without importing transformers."""
