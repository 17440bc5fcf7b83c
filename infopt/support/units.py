"""How figures are written for people."""


def mebibytes(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB"


def nats(kl: float) -> str:
    return f"{kl:.4f}" if kl < 0.1 else f"{kl:.3f}"
