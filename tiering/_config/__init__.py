"""Settings, budgets and the checks made before start-up."""

from .settings import Settings, SetupError, parse_settings
from .sizes import format_size
