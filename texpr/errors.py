"""The exception classes of texpr."""


class Error(Exception):
    """The base class of every texpr exception."""


class DefinitionError(Error):
    """A tensor definition is invalid, independently of any schedule."""


class ScheduleError(Error):
    """A schedule was rejected. The message gives the reason and the legal alternatives."""


class ArgumentError(Error):
    """The arguments of a call have an invalid count, shape or type."""


class BoundsError(Error, IndexError):
    """An index that could not be proved in bounds was out of bounds at run time."""


def create_bounds_error(access_description: str, index: int, extent: int) -> BoundsError:
    return BoundsError(
        f"{access_description} at index {index}, but its extent is {extent};"
        " correct the data, or guard the index with tx.where or tx.clip"
    )


class IRError(Error):
    """The IR is malformed, or has an unsupported op or statement: a defect in texpr or in an extension."""


def create_unsupported_op_error(component: str, op: str, dtype_name: str) -> IRError:
    return IRError(f"{component} has no rule for the op {op!r} on {dtype_name}")


def create_unsupported_statement_error(component: str, stmt: object) -> IRError:
    return IRError(f"{component} has no rule for the statement {type(stmt).__name__}")


class AllocationError(Error, MemoryError):
    """The memory for a result or a temporary buffer could not be allocated."""


class EmulationError(Error):
    """A listing is malformed or faulted at run time. `line` gives the location, with `column` for source errors."""

    def __init__(self, message: str, line: int | None = None, column: int | None = None) -> None:
        super().__init__(message)
        self.message, self.line, self.column = message, line, column

    def __str__(self) -> str:
        if self.line is None:
            return self.message
        return f"line {self.line}{f', column {self.column}' if self.column else ''}: {self.message}"


class TrapError(EmulationError):
    """A listing called `trap(code, values...)`."""

    def __init__(self, message: str, line: int | None = None, code: int = 0, values: tuple[float, ...] = ()) -> None:
        super().__init__(message, line)
        self.code, self.values = code, values
