"""The error of a template that cannot be rendered for one message."""

NOT_UTF8_MESSAGE = "a value is not UTF-8, which JSON requires"


class RenderError(ValueError):
    """Its message goes into logs and dead letters, so it quotes neither the payload nor a secret."""
