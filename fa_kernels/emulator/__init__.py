"""A PTX machine for the CPU: PTX in; memory effects, findings and counters out."""

from fa_kernels.emulator.inputs import Buffer, Line, Source
from fa_kernels.emulator.native import prepare
from fa_kernels.emulator.profile import Counters, Profile
from fa_kernels.emulator.program import Program
from fa_kernels.emulator.tensor_map import encode_tensor_map
from fa_kernels.emulator.trace import Event, Kind, Space, Trace, lanes

__all__ = [
    "Buffer",
    "Counters",
    "Event",
    "Kind",
    "Line",
    "Profile",
    "Program",
    "Source",
    "Space",
    "Trace",
    "encode_tensor_map",
    "lanes",
    "prepare",
]
