"""Settings, budgets and the checks made before start-up."""

from .settings import CommonSettings, SetupError
from .sizes import format_size
