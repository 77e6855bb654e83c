"""Stands in for SGLang's CPU kernels, which are not on PyPI. SGLang imports them even if unused."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*arguments, **options):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return absent
