"""Drop-ins for `megatron` and `transformers`. Import the one that you need."""
