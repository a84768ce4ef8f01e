from collections.abc import Callable

from wavesmith._core import CheckReport, Device, Error, Target


def check(
    target: Target, work: Callable[[Device], object], *, seed: int = 0, resident: int = 0
) -> CheckReport:
    """Runs `work` on a fresh simulated device with the checker on, up to the first launch with a finding."""
    device = Device.open(f"sim:{target.name}", check=True, seed=seed, resident=resident)
    try:
        work(device)
    except Error as error:
        if error.kind != Error.Kind.fault or device.report().is_clean:
            raise
    return device.report()
