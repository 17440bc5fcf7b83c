"""The CUDA kernels, in TIR. Each is a frozen dataclass, so equal ones are compiled once."""
