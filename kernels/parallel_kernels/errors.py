"""The root of the error family. It lives here because the kernels import nothing else of ours."""


class ParallelCoreError(Exception):
    """The base of every error that this library raises on purpose."""


class InputError(ParallelCoreError, ValueError):
    """A tensor given to a call has the wrong shape, type or values."""


class ConfigError(ParallelCoreError, ValueError):
    """An option or a config value is unknown, unsupported or at odds with another."""


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Raise `ConfigError` unless `value` is one of `choices`."""
    if value not in choices:
        raise ConfigError(f"{name}={value!r} is not supported. Use one of {', '.join(map(repr, choices))}.")
