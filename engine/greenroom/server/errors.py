"""Errors with an HTTP status, which each API then writes in its own format."""

import logging

from aiohttp import web

from greenroom.errors import EngineFault, PromptTooLong, UserError


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param  # the field at fault


class InvalidField(ApiError, ValueError):
    """Inside a schema's validator, `param` is relative to the value that is validated, and may be left out."""

    def __init__(self, problem: str, param: str = "") -> None:
        super().__init__(400, problem, "invalid_value", param)

    def __str__(self) -> str:
        return f"'{self.param}' {self.args[0]}."


class UnsupportedField(ApiError, ValueError):
    def __init__(self, feature: str, param: str = "") -> None:
        super().__init__(400, feature, "unsupported_parameter", param)

    def __str__(self) -> str:
        return f"This server does not support {self.args[0]}. Leave '{self.param}' out."


class ContextExceeded(ApiError):
    def __init__(self, cause: PromptTooLong) -> None:
        super().__init__(400, str(cause), "context_length_exceeded")
        self.tokens, self.context = cause.tokens, cause.context


class CannotEmbed(ApiError):
    def __init__(self, name: str) -> None:
        message = f"{name} is a chat model, and gives no embeddings. `greenroom pull all-minilm` gets one that does."
        super().__init__(400, message, "invalid_value", "model")


def api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case PromptTooLong():
            return ContextExceeded(error)
        case UserError():
            return ApiError(400, str(error))
        case EngineFault():
            return ApiError(500, str(error), "engine_fault")
        case web.HTTPException():
            return ApiError(error.status, f"{error.reason}. The routes are listed in docs/api.md.")
    logging.getLogger(__name__).error("A request failed", exc_info=error)
    return ApiError(500, f"The engine failed ({type(error).__name__}). The server's log has the details.")
