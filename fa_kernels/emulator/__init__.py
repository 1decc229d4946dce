"""A PTX machine for the CPU: PTX in; memory effects, findings and counters out."""

from fa_kernels.emulator.inputs import Buffer, Line, Source
from fa_kernels.emulator.profile import Counters, Profile
from fa_kernels.emulator.trace import Event, Kind, Space, Trace, lanes

__all__ = [
    "Buffer",
    "Counters",
    "Event",
    "Kind",
    "Line",
    "Profile",
    "Source",
    "Space",
    "Trace",
    "lanes",
]
