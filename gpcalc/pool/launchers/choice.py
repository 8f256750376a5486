"""The launcher that the settings name."""

from gpcalc.pool.launchers.attached import AttachLauncher
from gpcalc.pool.launchers.base import Launcher
from gpcalc.pool.launchers.local import LocalLauncher
from gpcalc.protocol.settings import Settings


def launcher_for(settings: Settings, model_bytes: int) -> Launcher:
    """Make the launcher of one calculator. It starts no rank yet."""
    if settings.launcher == "ray":
        from gpcalc.pool.launchers.on_ray import RayLauncher  # Ray is optional, and slow to import

        return RayLauncher(settings)
    if settings.launcher == "attach":
        return AttachLauncher(settings)
    return LocalLauncher(settings, model_bytes)
