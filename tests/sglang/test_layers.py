"""The tests that `make test` runs on a stand-in, here on SGLang's own classes."""

from test_sglang_layers import *  # noqa: F403
