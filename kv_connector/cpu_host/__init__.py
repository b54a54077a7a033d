def platform_plugin() -> str | None:
    return None
