"""The exception classes that xsarchive raises."""


class XsArchiveError(Exception):
    """Base class of all xsarchive exceptions."""


class InputError(XsArchiveError, ValueError):
    """A file, option or value that cannot be used (exit status 2)."""


class DamagedArchiveError(InputError):
    """An archive that fails a checksum or is internally inconsistent."""


class MissingMomentsError(InputError):
    """A solve that states no Legendre order would omit moments that the source library has."""


class SourceChangedError(InputError):
    """An open library, archive or dataset was modified, so its remaining data cannot be read."""


class LimitError(InputError):
    """Input beyond a stated limit, or too large for this machine."""


class MissingExtraError(InputError, ImportError):
    """An optional dependency is not installed."""


class ResultError(XsArchiveError, RuntimeError):
    """A result that must not be used (exit status 3)."""


class ConvergenceError(ResultError):
    """The iteration did not reach its tolerance."""


class UntrustedError(ResultError):
    """A neural error estimate exceeds its limit, or the data is inadequate for the problem."""


class AccuracyError(ResultError):
    """An archive or a discretisation does not reach the requested accuracy."""
