"""The exceptions that fa_kernels raises, beside ValueError and TypeError."""


class CompileError(RuntimeError):
    """The source did not compile, or there is no compiler.

    The message points at the user's own line. `log` holds the compiler's whole output.
    """

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class KernelFault(RuntimeError):
    """A kernel did something illegal: an access out of bounds, a race, a deadlock, ...

    `kind` names the fault in a few words, such as "out of bounds", for programs to match on.
    """

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind
