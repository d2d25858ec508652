"""Each operation's argument checks and shape rules, for every framework.

They read only shapes and dtypes, so they run on tracers and under torch.compile.
"""
