"""The root of the error family. It lives here because the kernels import nothing else of ours."""


class ParallelCoreError(Exception):
    """The base of every error that this library raises on purpose."""


class InputError(ParallelCoreError, ValueError):
    """A tensor given to a call has the wrong shape, type or values."""


class ConfigError(ParallelCoreError, ValueError):
    """An option or a config value is unknown, unsupported or at odds with another."""
