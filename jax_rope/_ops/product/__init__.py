"""The product of `qkv.project` and `mla.project_q`, which takes each head through its steps before it is stored."""
