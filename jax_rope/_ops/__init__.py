"""One folder for each operation: `api`, then `op`, then `kernel`, `portable` and `config`."""
