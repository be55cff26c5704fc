"""The errors gemcut raises on purpose. Each message names the cause and the remedy."""


class GemcutError(Exception):
    """Base of every error that gemcut raises on purpose."""


class ArgumentError(GemcutError, ValueError):
    """An argument has the wrong value, shape, dtype or device."""


class ContextError(ArgumentError):
    """A prompt is longer than the engine takes."""


class CheckpointError(GemcutError):
    """A checkpoint cannot be read or written faithfully."""


class ControlError(GemcutError, RuntimeError):
    """A runtime setting was refused, or did not take."""


class CoreError(GemcutError, RuntimeError):
    """The native core could not be built or loaded, or a launch failed."""


class SamplingError(GemcutError, RuntimeError):
    """A model's scores are no distribution to draw a token from."""


class SlowPathError(GemcutError):
    """Strict mode met a weight that would be slow, expanded or left unconverted."""


class CalibrationWarning(UserWarning):
    """Calibration fell back to a simpler treatment, so the model may be less accurate than it could be."""


class SlowPathWarning(UserWarning):
    """The result is right, but it is not computed the fast way."""
